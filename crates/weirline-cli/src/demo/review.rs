//! The demo's last act: a partner's dead letters are reviewed, replayed and reconciled.

use std::path::PathBuf;

use weirline_recovery::{Act, Audit, AuditOptions, Recovery, Selection};
use weirline_sinks::{SqlOptions, SqliteSink};

use super::payments::{BAD_PARTNER, ITS_RULES};
use crate::audit;

pub(super) struct Desk {
    pub(super) recovery: Recovery,
    pub(super) partner_rules: PathBuf,
    pub(super) books: PathBuf,
}

impl Desk {
    /// Blocks. `letters` is how many the store is to have first.
    pub(super) fn review(&self, letters: u64) -> anyhow::Result<Audit> {
        let recovery = &self.recovery;
        let groups = super::wait_for("the review store", || {
            let groups = recovery.summary(&Selection::default())?.groups;
            Ok((groups.iter().map(|group| group.count as u64).sum::<u64>() == letters)
                .then_some(groups))
        })?;
        for group in groups {
            let partner = group.partner_id.as_deref().unwrap_or("an unknown partner");
            say!("   -> To review: {} of {} from {partner}.", group.count, group.error_class);
        }

        let chosen = recovery
            .select(&Selection { partner: Some(BAD_PARTNER.into()), ..Selection::default() })?;
        let dry_run = || anyhow::Ok(recovery.dry_run(&chosen, |_| true)?.rules);
        say!(
            "   -> A dry run of {BAD_PARTNER}'s: {} would be rejected again.",
            dry_run()?.rejected
        );
        std::fs::write(&self.partner_rules, format!("[{BAD_PARTNER}.fields]\n{ITS_RULES}\n"))?;
        say!("   -> Its rules are corrected: {ITS_RULES}");
        say!("   -> Another dry run: {} would pass.", dry_run()?.passed);

        let act =
            Act { why: Some("the partner confirmed its date format".into()), ..Act::by("demo") };
        let sent = recovery.replay(&chosen, &act, |_| true)?.done;
        let outcomes = super::wait_for("the replays", || {
            Ok(Some(recovery.wait(&chosen, |_| false)?).filter(|outcomes| outcomes.replaying == 0))
        })?;
        say!("   -> {sent} replayed, {} resolved.", outcomes.resolved);
        say!(
            "   -> Replayed again by mistake: {} sent.",
            recovery.replay(&chosen, &act, |_| true)?.done
        );

        say!("\n5. The audit. The topic is reconciled with the table and the dead letters.\n");
        let books = SqliteSink::new(&self.books, SqlOptions::new("payments"))
            .books(&["id".into()], Some("cents"))?;
        let audit = super::wait_for("the commits", || {
            Ok(Some(recovery.audit(&books, AuditOptions::default(), |_| {})?)
                .filter(|audit| audit.unread.count == 0))
        })?;
        audit::text(&audit, Some("cents"))
            .lines()
            .for_each(|line| say!("{}", format!("  {line}").trim_end()));
        Ok(audit)
    }
}
