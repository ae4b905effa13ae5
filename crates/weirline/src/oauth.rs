//! OAuth tokens for the brokers. One serves all of an engine's clients.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::{Error, Failure};

/// What [`Builder::oauth`](crate::Builder::oauth) is given.
#[derive(Clone)]
pub struct OAuthToken {
    /// The bearer token.
    pub token: String,
    /// Who it stands for.
    pub principal: String,
    /// When the brokers stop taking it.
    pub expires_at: SystemTime,
}

impl std::fmt::Debug for OAuthToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OAuthToken").field("principal", &self.principal).finish_non_exhaustive()
    }
}

impl OAuthToken {
    pub(crate) fn expires_at_ms(&self) -> i64 {
        self.expires_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
            as i64
    }
}

type Fetch = Box<dyn Fn() -> Result<OAuthToken, Failure> + Send + Sync>;

pub(crate) struct Tokens {
    /// Locked for as long as a fetch takes.
    fetch: Mutex<Fetch>,
    /// With the time when it is half used up.
    latest: Mutex<Option<(OAuthToken, SystemTime)>>,
}

impl Tokens {
    pub(crate) fn new(fetch: Fetch) -> Self {
        Self { fetch: Mutex::new(fetch), latest: Mutex::default() }
    }

    /// Never waits, so the poll loop may ask.
    pub(crate) fn latest(&self) -> Option<OAuthToken> {
        self.latest.lock().as_ref().map(|(token, _)| token.clone())
    }

    /// Blocks if it is time for a new one.
    pub(crate) fn fresh(&self) -> Result<OAuthToken, Error> {
        let (fetch, now) = (self.fetch.lock(), SystemTime::now());
        if let Some((token, _)) =
            self.latest.lock().as_ref().filter(|(_, renew_at)| now < *renew_at)
        {
            return Ok(token.clone());
        }
        let token =
            fetch().map_err(|why| Error::Kafka(format!("there is no OAuth token: {why}")))?;
        let life = token.expires_at.duration_since(now).unwrap_or(Duration::ZERO);
        *self.latest.lock() = Some((token.clone(), now + life / 2));
        Ok(token)
    }
}
