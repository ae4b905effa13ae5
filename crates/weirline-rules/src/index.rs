//! Checks a JSON text in one pass, and notes where its fields are.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use jiff::Timestamp;
use jiter::{Jiter, JiterError, Peek};
use smallvec::SmallVec;

use crate::DEEPEST_NESTING;

/// Up to this many names have their tags compared, which mostly settles that none is there twice.
const FEW_NAMES: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Span(pub(crate) u32, u32);

impl Span {
    pub(crate) fn range(self) -> Range<usize> {
        self.0 as usize..self.1 as usize
    }
}

/// A member of the outermost object, or of one that only objects lead to.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    /// Where the object that has it starts.
    pub(crate) object: u32,
    /// Inside its quotes.
    name: Span,
    /// Of the name with its escapes undone.
    pub(crate) tag: u32,
    pub(crate) value: Span,
    name_is_verbatim: bool,
    /// Its value is a string with no escapes.
    pub(crate) is_verbatim: bool,
}

impl Member {
    fn name<'a>(&self, text: &'a str) -> Cow<'a, str> {
        unquoted(&text[self.name.0 as usize - 1..=self.name.1 as usize])
    }

    #[inline(always)]
    pub(crate) fn is_named(&self, text: &str, name: &str) -> bool {
        match self.name_is_verbatim {
            true => text.as_bytes()[self.name.range()] == *name.as_bytes(),
            false => self.name(text) == name,
        }
    }
}

/// Where things are in a text. The rules attach it to a record.
#[derive(Clone)]
pub(crate) struct Index {
    pub(crate) root: Span,
    pub(crate) members: SmallVec<Member, 10>,
    /// What the rules made of the values that start at these places.
    pub(crate) instants: SmallVec<(usize, Timestamp), 1>,
}

impl Index {
    /// Or why the text is malformed.
    #[inline(always)]
    pub(crate) fn of(text: &str) -> Result<Self, String> {
        let mut scan = Scan { text, cursor: Jiter::new(text.as_bytes()), members: SmallVec::new() };
        let root = scan.cursor.peek().map_err(Stop::from).and_then(|first| scan.value(first, 0));
        match root.and_then(|(root, _)| Ok(scan.cursor.finish().map(|()| root)?)) {
            Ok(root) => Ok(Self { root, members: scan.members, instants: SmallVec::new() }),
            Err(Stop::Syntax(error)) => {
                Err(format!("the value is not JSON: {}", error.description(&scan.cursor)))
            }
            Err(Stop::Twice) => Err("an object has the same name twice".into()),
            Err(Stop::TooDeep) => {
                Err(format!("the value nests deeper than the limit of {DEEPEST_NESTING}"))
            }
        }
    }
}

/// Differs for most names, so that few have to be compared.
#[inline]
pub(crate) fn tag_of(name: &str) -> u32 {
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    hasher.write(name.as_bytes());
    (hasher.finish() >> 32) as u32
}

fn share_a_tag(members: &[Member]) -> bool {
    let mut seen = [0u64; 16];
    members.iter().enumerate().any(|(at, member)| {
        let (word, bit) = (&mut seen[(member.tag >> 28) as usize], 1 << (member.tag % 64));
        std::mem::replace(word, *word | bit) & bit != 0
            && members[..at].iter().any(|it| (it.tag, it.object) == (member.tag, member.object))
    })
}

/// `quoted` has been checked.
pub(crate) fn unquoted(quoted: &str) -> Cow<'_, str> {
    match quoted.as_bytes().contains(&b'\\') {
        false => quoted[1..quoted.len() - 1].into(),
        true => {
            Jiter::new(quoted.as_bytes()).next_str().expect("a checked string").to_owned().into()
        }
    }
}

enum Stop {
    /// It is boxed so that each step's result fits in registers.
    Syntax(Box<JiterError>),
    Twice,
    TooDeep,
}

impl From<JiterError> for Stop {
    #[cold]
    fn from(error: JiterError) -> Self {
        Self::Syntax(error.into())
    }
}

struct Scan<'a> {
    text: &'a str,
    cursor: Jiter<'a>,
    members: SmallVec<Member, 10>,
}

impl Scan<'_> {
    /// Also says whether it is a string with no escapes, as undoing one always makes a text shorter.
    #[inline(always)]
    fn value(&mut self, first: Peek, depth: usize) -> Result<(Span, bool), Stop> {
        let (start, mut decoded) = (self.cursor.current_index(), None);
        match first {
            // Decoding, unlike skipping, finds half a surrogate pair.
            Peek::String => decoded = Some(self.cursor.known_str()?.len()),
            Peek::Array | Peek::Object if depth == DEEPEST_NESTING => return Err(Stop::TooDeep),
            Peek::Object => self.object(start as u32, depth + 1)?,
            Peek::Array => self.array(depth + 1)?,
            _ => self.cursor.known_skip(first)?,
        }
        let end = self.cursor.current_index();
        Ok((
            Span(start as u32, end as u32),
            decoded.is_some_and(|length| start + length + 2 == end),
        ))
    }

    fn array(&mut self, depth: usize) -> Result<(), Stop> {
        let (kept, mut item) = (self.members.len(), self.cursor.known_array()?);
        while let Some(first) = item {
            self.value(first, depth)?;
            self.members.truncate(kept);
            item = self.cursor.array_step()?;
        }
        Ok(())
    }

    fn object(&mut self, object: u32, depth: usize) -> Result<(), Stop> {
        let (text, first_member, mut from) = (self.text, self.members.len(), object);
        // A name with escapes is decoded elsewhere, and so has no place in the text.
        let tag_and_place = |name: &str| (tag_of(name), text.substr_range(name));
        let mut next = self.cursor.known_object()?.map(tag_and_place);
        while let Some((tag, place)) = next {
            let name = match place {
                Some(place) => Span(place.start as u32, place.end as u32),
                None => self.name_after(from),
            };
            let first = self.cursor.peek()?;
            let ((value, is_verbatim), name_is_verbatim) =
                (self.value(first, depth)?, place.is_some());
            self.members.push(Member { object, name, tag, value, name_is_verbatim, is_verbatim });
            from = value.1;
            next = self.cursor.next_key()?.map(tag_and_place);
        }

        let members = &self.members[first_member..];
        let own = || members.iter().filter(|member| member.object == object);
        let has_twins = (members.len() > FEW_NAMES || share_a_tag(members)) && {
            let mut seen =
                foldhash::HashSet::with_capacity_and_hasher(own().count(), Default::default());
            !own().all(|member| seen.insert(member.name(text)))
        };
        if has_twins { Err(Stop::Twice) } else { Ok(()) }
    }

    /// The name that has just been read. Only punctuation and white space lie around its quotes.
    #[cold]
    fn name_after(&self, from: u32) -> Span {
        let around = &self.text[from as usize..self.cursor.current_index()];
        let (open, close) = around.find('"').zip(around.rfind('"')).expect("a name");
        Span(from + open as u32 + 1, from + close as u32)
    }
}
