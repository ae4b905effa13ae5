//! OAuth tokens for the brokers. One serves all of an engine's clients.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::engine::blocking;
use crate::time::Throttle;
use crate::{Error, Failure};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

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
    failures: Throttle,
}

impl Tokens {
    pub(crate) fn new(fetch: Fetch) -> Self {
        Self { fetch: Mutex::new(fetch), latest: Mutex::default(), failures: Throttle::default() }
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
        let (token, renew_in) = match fetch() {
            Ok(token) => {
                let life = token.expires_at.duration_since(now).unwrap_or_default();
                (token, life / 2)
            }
            Err(why) => {
                if self.failures.lets_through() {
                    tracing::warn!("the OAuth token cannot be renewed: {why}");
                }
                let still_valid = self.latest().filter(|token| token.expires_at > now);
                let none = || Error::Kafka(format!("there is no OAuth token: {why}"));
                (still_valid.ok_or_else(none)?, RETRY_INTERVAL)
            }
        };
        *self.latest.lock() = Some((token.clone(), now + renew_in));
        Ok(token)
    }

    /// For the poll loop, which cannot wait for one.
    pub(crate) async fn keep_fresh(self: Arc<Self>) -> Result<(), Error> {
        loop {
            let has_one = blocking(&self, Self::fresh).await.is_ok();
            tokio::time::sleep(if has_one { LOOK_INTERVAL } else { RETRY_INTERVAL }).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_serves_until_it_expires_while_no_new_one_can_be_had() {
        let (tokens, now) =
            (Tokens::new(Box::new(|| Err(Failure::retry("down")))), SystemTime::now());
        let fresh = |expires_at| {
            let token = OAuthToken { token: "old".into(), principal: String::new(), expires_at };
            *tokens.latest.lock() = Some((token, now));
            tokens.fresh().ok().map(|it| it.token)
        };
        assert_eq!([now + Duration::from_secs(3600), now].map(fresh), [Some("old".into()), None]);
    }
}
