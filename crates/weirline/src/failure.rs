//! How a handler tells the engine what a failure means.

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use weirline_core::{Cause, FailureKind, Fault};

type BoxError = Box<dyn StdError + Send + Sync>;

const LONGEST_MESSAGE: usize = 1024;
const LONGEST_CLASS: usize = 128;
const LONGEST_DELAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A failed call, and what the engine should do about it.
///
/// | Made with | Means | The engine |
/// |---|---|---|
/// | [`reject`](Self::reject) | The record can never succeed. | Dead-letters it at once. |
/// | [`retry`](Self::retry) | The cause is unclear. | Tries again, within the retry budget. |
/// | [`unavailable`](Self::unavailable) | The sink is down. | Waits, and never dead-letters. |
/// | [`fatal`](Self::fatal) | The process cannot go on. | Commits what is safe, and stops. |
///
/// Each takes an error or a message. If the error has a `Failure` anywhere in its chain, as an
/// `anyhow::Error` may, that one's meaning is kept. `?` turns an `anyhow::Error`, a boxed error or
/// an I/O error into a `retry`, by the same rule.
///
/// ```
/// use anyhow::Context;
/// use weirline::{Failure, FailureKind};
///
/// let refused: Result<(), _> = Err(Failure::reject("card expired").class("CardExpired"));
/// let failure = Failure::from(refused.context("charging").unwrap_err());
/// assert_eq!(failure.kind(), FailureKind::Reject);
/// assert_eq!(failure.class_name(), Some("CardExpired"));
/// assert_eq!(failure.to_string(), "charging: card expired");
/// ```
#[derive(Clone, Debug)]
pub struct Failure(Box<Meaning>);

/// The source of a `Failure`. Boxing an `anyhow::Error` hides the type of the outermost error,
/// but not of its source, so this is what a search of the chain looks for.
#[derive(Clone, Debug)]
struct Meaning(Fault);

impl Failure {
    /// This record can never succeed.
    pub fn reject(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Reject, &*cause.into())
    }

    /// This attempt failed, and it is unclear whether the record or the sink is at fault.
    pub fn retry(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Retry, &*cause.into())
    }

    /// The sink is down, overloaded or misconfigured.
    pub fn unavailable(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Unavailable, &*cause.into())
    }

    /// The process cannot go on.
    pub fn fatal(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Fatal, &*cause.into())
    }

    fn new(kind: FailureKind, cause: &(dyn StdError + 'static)) -> Self {
        let mut fault = Fault::new(kind, Cause::Answer, "");
        let mut message = String::new();
        for link in std::iter::successors(Some(cause), |&link| link.source()) {
            if let Some(Meaning(inner)) = link.downcast_ref() {
                fault = inner.clone();
                break;
            }
            // Many errors repeat their source in their own text.
            let text = link.to_string();
            if !message.ends_with(&text) {
                message += if message.is_empty() { "" } else { ": " };
                message += &text;
            }
        }
        fault.message = capped(&message).into();
        Self(Box::new(Meaning(fault)))
    }

    /// Names the sort of failure, for the dead letter's `x-error-class` header.
    #[must_use]
    pub fn class(mut self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.0.0.class = Some(name[..name.floor_char_boundary(LONGEST_CLASS)].into());
        self
    }

    /// Waits at least this long, up to a day, before the next attempt.
    #[must_use]
    pub fn after(mut self, delay: Duration) -> Self {
        self.0.0.delay = delay.min(LONGEST_DELAY);
        self
    }

    /// Names the records at fault by their positions in the batch, which saves halving it.
    /// Each is then run alone, and the others together.
    #[must_use]
    pub fn blame(mut self, positions: impl IntoIterator<Item = usize>) -> Self {
        self.0.0.culprits.extend(positions);
        self
    }

    /// What the failure means.
    pub fn kind(&self) -> FailureKind {
        self.0.0.kind
    }

    /// The name given to [`class`](Self::class).
    pub fn class_name(&self) -> Option<&str> {
        self.0.0.class.as_deref()
    }

    /// The wait given to [`after`](Self::after), or zero.
    pub fn delay(&self) -> Duration {
        self.0.0.delay
    }

    pub(crate) fn into_fault(self) -> Box<Fault> {
        self.0.0.into()
    }
}

pub(crate) fn capped(message: &str) -> &str {
    &message[..message.floor_char_boundary(LONGEST_MESSAGE)]
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.0.message)
    }
}

impl StdError for Failure {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}

impl fmt::Display for Meaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "classed as {:?}", self.0.kind)
    }
}

impl StdError for Meaning {}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::retry(error)
    }
}

impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        Self::retry(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::retry(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_meaning_at_any_depth_of_a_chain() {
        let down = || Failure::unavailable("down").after(Duration::from_secs(3));
        let wrapped = [
            Failure::retry(down()),
            Failure::retry(anyhow::Error::from(down())),
            Failure::reject(anyhow::Error::from(down()).context("a").context("b")),
            std::io::Error::other(down()).into(),
        ];
        for failure in wrapped {
            assert_eq!(failure.kind(), FailureKind::Unavailable);
            assert_eq!(failure.delay(), Duration::from_secs(3));
            assert!(failure.to_string().ends_with("down"));
        }
    }

    #[test]
    fn an_unclassified_error_is_a_retry() {
        assert_eq!(Failure::from(anyhow::anyhow!("oops")).kind(), FailureKind::Retry);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(Failure::reject("€".repeat(5000)).to_string(), "€".repeat(341));
    }
}
