//! The calls to librdkafka that its Rust wrapper lacks. All of the crate's `unsafe` is here.
//!
//! The wrapper reads one message at a time, at about twice the cost of a batch read. It panics on
//! header names and commit metadata that are not UTF-8, and knows no leader epochs, topic ids or
//! members of a group under the consumer protocol.

use std::ffi::{CStr, CString, c_void};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::client::Client;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{BorrowedHeaders, OwnedHeaders};
use rdkafka::{ClientContext, TopicPartitionList};

use super::{Consumer, TopicPartition};
use crate::{Header, OAuthToken};

type Callback = Box<dyn Fn() + Send + Sync>;

/// # Safety
/// `data` is null, or points to `len` bytes that stay unchanged for `'a`.
unsafe fn bytes<'a>(data: *const c_void, len: usize) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!data.is_null()).then(|| unsafe { std::slice::from_raw_parts(data.cast(), len) })
}

/// One of a consumer's queues. It keeps the consumer alive, as librdkafka requires.
pub(crate) struct Queue {
    queue: NonNull<sys::rd_kafka_queue_t>,
    _on_arrival: Box<Callback>,
    consumer: Arc<Consumer>,
}

impl Queue {
    /// The queue that `poll` serves. `on_arrival` runs when the queue stops being empty, and under
    /// its lock, so it must take none of the client's.
    pub(crate) fn main(consumer: &Arc<Consumer>, on_arrival: Callback) -> Option<Self> {
        // SAFETY: the client is alive.
        let queue = unsafe { sys::rd_kafka_queue_get_consumer(consumer.client().native_ptr()) };
        Some(Self::watch(consumer, NonNull::new(queue)?, on_arrival))
    }

    /// Splits a partition's records off the main queue. Do this before assigning it.
    pub(crate) fn split(
        consumer: &Arc<Consumer>,
        name: &TopicPartition,
        on_arrival: Callback,
    ) -> Option<Self> {
        check_release().ok()?;
        let (client, topic) = (consumer.client().native_ptr(), CString::new(&*name.topic).ok()?);
        // SAFETY: the client is alive, and the name is copied.
        let queue =
            unsafe { sys::rd_kafka_queue_get_partition(client, topic.as_ptr(), name.partition) };
        let queue = NonNull::new(queue)?;
        // SAFETY: the queue was just made, and a null destination ends forwarding.
        unsafe { sys::rd_kafka_queue_forward(queue.as_ptr(), ptr::null_mut()) };
        Some(Self::watch(consumer, queue, on_arrival))
    }

    fn watch(consumer: &Arc<Consumer>, queue: NonNull<sys::rd_kafka_queue_t>, f: Callback) -> Self {
        unsafe extern "C" fn call(_: *mut sys::rd_kafka_t, callback: *mut c_void) {
            // SAFETY: it is the pointer given below.
            unsafe { (*callback.cast::<Callback>())() }
        }
        let on_arrival = Box::new(f);
        let callback = ptr::from_ref::<Callback>(&on_arrival).cast_mut().cast();
        // SAFETY: the callback has a fixed address, and is unregistered before it is freed.
        unsafe { sys::rd_kafka_queue_cb_event_enable(queue.as_ptr(), Some(call), callback) };
        Self { queue, _on_arrival: on_arrival, consumer: consumer.clone() }
    }

    pub(crate) fn len(&self) -> usize {
        // SAFETY: the queue is alive.
        unsafe { sys::rd_kafka_queue_length(self.queue.as_ptr()) }
    }

    /// Takes up to `most` messages that are already there. Only for a partition's queue.
    pub(crate) fn read(&mut self, most: usize) -> Batch {
        let mut messages = Vec::<Message>::with_capacity(most);
        // SAFETY: a `Message` is a pointer, the buffer has room for `most`, and the first `count`
        // are written. `&mut self` keeps this call from running twice at once.
        unsafe {
            let buffer = messages.as_mut_ptr().cast();
            let count = sys::rd_kafka_consume_batch_queue(self.queue.as_ptr(), 0, buffer, most);
            messages.set_len(count.max(0) as usize);
        }
        Batch { messages, _consumer: self.consumer.clone() }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: unregistering takes the queue's lock, so no callback is running after it.
        unsafe {
            sys::rd_kafka_queue_cb_event_enable(self.queue.as_ptr(), None, ptr::null_mut());
            sys::rd_kafka_queue_destroy(self.queue.as_ptr());
        }
    }
}

/// The start of librdkafka's `rd_kafka_msg_t`, which every consumed message is the head of.
///
/// The calls for headers allocate even when there are none, and cut names at the first NUL.
#[repr(C)]
struct Consumed {
    public: sys::rd_kafka_message_t,
    link: [*const c_void; 2],
    flags: i32,
    timestamp_type: i32,
    timestamp: i64,
    parsed_headers: *const c_void,
    status: i32,
    broker: i32,
    headers: WireBytes,
    leader_epoch: i32,
}

#[repr(C)]
struct WireBytes {
    len: i32,
    data: *const c_void,
    inline: [u8; 1],
}

/// The manifest asks for this release, but a build can link the system's library instead.
const MIRRORED_RELEASE: &str = "2.16.";

/// Fails unless [`Consumed`] is known to be right.
pub(crate) fn check_release() -> Result<(), String> {
    match rdkafka::util::get_rdkafka_version().1 {
        linked if linked.starts_with(MIRRORED_RELEASE) => Ok(()),
        linked => Err(format!("librdkafka {linked} is linked, and {MIRRORED_RELEASE}x is needed")),
    }
}

/// The messages of one read, and so of one partition. They are dropped before their consumer.
pub(crate) struct Batch {
    messages: Vec<Message>,
    _consumer: Arc<Consumer>,
}

impl Batch {
    /// Frees all but the first. librdkafka forbids any call in a queue's callback, but in this release
    /// freeing a message takes none of its locks, unless that is the last to refer to its partition.
    pub(crate) fn thin_out(&mut self) {
        /// The block around a message.
        const BLOCK: std::ops::Range<isize> = -128..256;
        const LEAD: usize = 8;
        // An error need not refer to the partition.
        while self.len() > 1 && self[0].error().is_none() {
            if let Some(soon) = self.len().checked_sub(LEAD).map(|at| self[at].0.addr().get()) {
                BLOCK.step_by(CACHE_LINE).for_each(|by| prefetch(soon.wrapping_add_signed(by)));
            }
            self.messages.pop();
        }
    }
}

impl Deref for Batch {
    type Target = [Message];

    fn deref(&self) -> &[Message] {
        &self.messages
    }
}

/// A record, or an error in its place.
#[repr(transparent)]
pub(crate) struct Message(NonNull<sys::rd_kafka_message_t>);

// SAFETY: it has one owner, and librdkafka counts references to what it shares atomically.
unsafe impl Send for Message {}

impl Message {
    fn fields(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is alive until it is dropped.
        unsafe { self.0.as_ref() }
    }

    /// If there is one, the value is its text.
    pub(crate) fn error(&self) -> Option<RDKafkaErrorCode> {
        let error = self.fields().err;
        (error != sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR).then(|| error.into())
    }

    pub(crate) fn offset(&self) -> i64 {
        self.fields().offset
    }

    pub(crate) fn key(&self) -> Option<&[u8]> {
        // SAFETY: the message owns its key.
        unsafe { bytes(self.fields().key, self.fields().key_len) }
    }

    pub(crate) fn value(&self) -> Option<&[u8]> {
        // SAFETY: the message owns its value.
        unsafe { bytes(self.fields().payload, self.fields().len) }
    }

    fn private(&self) -> &Consumed {
        // SAFETY: records and errors alike are the head of an `rd_kafka_msg_t`, and no queue is
        // split before `check_release` has passed.
        unsafe { self.0.cast().as_ref() }
    }

    /// Negative if the record has none.
    pub(crate) fn timestamp(&self) -> i64 {
        if self.private().timestamp_type == 0 { -1 } else { self.private().timestamp }
    }

    pub(crate) fn leader_epoch(&self) -> i32 {
        self.private().leader_epoch
    }

    /// The headers in Kafka's own encoding.
    pub(crate) fn headers(&self) -> &[u8] {
        let WireBytes { len, data, .. } = self.private().headers;
        // SAFETY: they lie in the fetched buffer, which the message keeps alive.
        unsafe { bytes(data, len.max(0) as usize) }.unwrap_or_default()
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { sys::rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}

/// Changes how long a running consumer's next fetches may wait for records.
pub(crate) fn set_fetch_wait(consumer: &Consumer, wait: Duration) {
    let (Ok(()), Ok(ms)) = (check_release(), CString::new(wait.as_millis().to_string())) else {
        return;
    };
    let (name, mut why) = (c"fetch.wait.max.ms", [0; 256]);
    // SAFETY: the client is alive, and owns its settings. librdkafka does not offer to change them,
    // but in this release the call stores one aligned integer, which each fetch reads anew and only
    // for itself. So a fetch that races with it takes either value, and both are valid.
    unsafe {
        let live = sys::rd_kafka_conf(consumer.client().native_ptr()).cast_mut();
        sys::rd_kafka_conf_set(live, name.as_ptr(), ms.as_ptr(), why.as_mut_ptr(), why.len());
    }
}

pub(crate) const CACHE_LINE: usize = 64;

/// Asks for the memory at an address to be brought into the cache. Any address will do.
#[inline]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and a processor without this one skips it.
    // The intrinsic would give the plain one, which leaves the line shared with the core that had it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}

/// Headers for a producer, with names of any bytes.
pub(crate) fn owned_headers<'a>(headers: impl Iterator<Item = Header<'a>>) -> OwnedHeaders {
    // Room for a dead letter's.
    let owned = OwnedHeaders::new_with_capacity(16);
    let list = ptr::from_ref::<BorrowedHeaders>(owned.as_borrowed()).cast_mut().cast();
    for Header { name, value } in headers {
        let (value, value_len) = value.map_or((ptr::null(), 0), |v| (v.as_ptr(), v.len() as isize));
        // SAFETY: `BorrowedHeaders` is the wrapper's zero-sized stand-in at the list's address,
        // nothing else has the list yet, and both slices are copied.
        unsafe {
            sys::rd_kafka_header_add(
                list,
                name.as_ptr().cast(),
                name.len() as isize,
                value.cast(),
                value_len,
            );
        }
    }
    owned
}

fn element(list: &TopicPartitionList, index: usize) -> *mut sys::rd_kafka_topic_partition_t {
    assert!(index < list.count());
    // SAFETY: the list is alive, and the index is in range.
    unsafe { (*list.ptr()).elems.add(index) }
}

/// The metadata and leader epoch of a commit.
pub(crate) fn commit_details(list: &TopicPartitionList, index: usize) -> (&[u8], i32) {
    let element = element(list, index);
    // SAFETY: the list owns the element and its metadata.
    unsafe {
        let metadata = bytes((*element).metadata, (*element).metadata_size).unwrap_or_default();
        (metadata, sys::rd_kafka_topic_partition_get_leader_epoch(element))
    }
}

pub(crate) fn set_leader_epoch(list: &mut TopicPartitionList, index: usize, epoch: i32) {
    // SAFETY: the element is alive, and borrowed mutably with its list.
    unsafe { sys::rd_kafka_topic_partition_set_leader_epoch(element(list, index), epoch) }
}

/// Hands a client a token outside its own requests for one.
pub(crate) fn set_token<C: ClientContext>(
    client: &Client<C>,
    token: &OAuthToken,
) -> Result<(), String> {
    let text = |text: &str| CString::new(text).map_err(|_| "it holds a NUL character");
    let (value, principal, mut why) = (text(&token.token)?, text(&token.principal)?, [0u8; 256]);
    // SAFETY: the client is alive, both strings are copied, and `why` has the room that is named.
    let error = unsafe {
        let (client, until) = (client.native_ptr(), token.expires_at_ms());
        let (room, size) = (why.as_mut_ptr().cast(), why.len());
        sys::rd_kafka_oauthbearer_set_token(
            client,
            value.as_ptr(),
            until,
            principal.as_ptr(),
            ptr::null_mut(),
            0,
            room,
            size,
        )
    };
    succeeded(error)
        .map_err(|_| CStr::from_bytes_until_nul(&why).unwrap_or_default().to_string_lossy().into())
}

fn succeeded(error: sys::rd_kafka_resp_err_t) -> Result<(), RDKafkaErrorCode> {
    match error.into() {
        RDKafkaErrorCode::NoError => Ok(()),
        error => Err(error),
    }
}

/// Makes an admin request with `send`, and gives its answer to `read` if there is no error.
fn ask<T>(
    (consumer, broker): (&Consumer, i32),
    (operation, timeout): (sys::rd_kafka_admin_op_t, Duration),
    send: impl FnOnce(
        *mut sys::rd_kafka_t,
        *mut sys::rd_kafka_AdminOptions_t,
        *mut sys::rd_kafka_queue_t,
    ),
    read: impl FnOnce(*mut sys::rd_kafka_event_t) -> Result<T, RDKafkaErrorCode>,
) -> Result<T, RDKafkaErrorCode> {
    let client = consumer.client().native_ptr();
    // SAFETY: each object is made, used and destroyed here, in that order. A request copies its
    // arguments, and is always answered.
    unsafe {
        let (options, queue) =
            (sys::rd_kafka_AdminOptions_new(client, operation), sys::rd_kafka_queue_new(client));
        sys::rd_kafka_AdminOptions_set_request_timeout(
            options,
            timeout.as_millis() as i32,
            ptr::null_mut(),
            0,
        );
        sys::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        send(client, options, queue);
        let event = sys::rd_kafka_queue_poll(queue, -1);
        let answer = succeeded(sys::rd_kafka_event_error(event)).and_then(|()| read(event));
        sys::rd_kafka_event_destroy(event);
        sys::rd_kafka_queue_destroy(queue);
        sys::rd_kafka_AdminOptions_destroy(options);
        answer
    }
}

/// Asks a broker for a topic's id, and gives half of its bits: 0 if the broker has no ids.
pub(crate) fn topic_id(
    consumer: &Consumer,
    topic: &str,
    broker: i32,
    timeout: Duration,
) -> Result<u64, RDKafkaErrorCode> {
    let topic = CString::new(topic).map_err(|_| RDKafkaErrorCode::InvalidTopic)?;
    // SAFETY: `ask` gives live objects, and the request copies the collection.
    let send = |client, options: *mut _, queue| unsafe {
        let topics = sys::rd_kafka_TopicCollection_of_topic_names(&mut topic.as_ptr(), 1);
        sys::rd_kafka_DescribeTopics(client, topics, options, queue);
        sys::rd_kafka_TopicCollection_destroy(topics);
    };
    // SAFETY: the event owns all that is read, and a null error reads as no error.
    let read =
        |event| unsafe {
            let (result, mut count) = (sys::rd_kafka_event_DescribeTopics_result(event), 0);
            let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            let topic = *(count > 0).then_some(topics).ok_or(RDKafkaErrorCode::BadMessage)?;
            succeeded(sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)))?;
            Ok(sys::rd_kafka_Uuid_least_significant_bits(sys::rd_kafka_TopicDescription_topic_id(
                topic,
            )) as u64)
        };
    ask(
        (consumer, broker),
        (sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout),
        send,
        read,
    )
}

/// Asks a group's coordinator how many members it has, under either protocol.
pub(crate) fn members(
    consumer: &Consumer,
    group: &str,
    broker: i32,
    timeout: Duration,
) -> Result<usize, RDKafkaErrorCode> {
    let group = CString::new(group).map_err(|_| RDKafkaErrorCode::InvalidGroupId)?;
    // SAFETY: `ask` gives live objects, and the name is copied.
    let send = |client, options: *mut _, queue| unsafe {
        sys::rd_kafka_DescribeConsumerGroups(client, &mut group.as_ptr(), 1, options, queue);
    };
    // SAFETY: as for a topic's id.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_DescribeConsumerGroups_result(event), 0);
        let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        let group = *(count > 0).then_some(groups).ok_or(RDKafkaErrorCode::BadMessage)?;
        match succeeded(sys::rd_kafka_error_code(sys::rd_kafka_ConsumerGroupDescription_error(
            group,
        ))) {
            Err(RDKafkaErrorCode::GroupIdNotFound) => Ok(0),
            found => found.map(|()| sys::rd_kafka_ConsumerGroupDescription_member_count(group)),
        }
    };
    ask(
        (consumer, broker),
        (sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS, timeout),
        send,
        read,
    )
}
