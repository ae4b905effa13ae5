//! The JSON that the console's pages ask for.

use std::sync::Arc;

use axum::extract::{Path, Query, State as Shared};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use weirline::{Failure, Screening};
use weirline_admin::Refusal;

use super::jobs::{Jobs, Kind};
use crate::{Act, Cursor, Error, Letter, Recovery, Result, Selection, State};

const PAGE: usize = 100;
const LONGEST_KEY: usize = 80;

struct App {
    recovery: Recovery,
    jobs: Jobs,
}

type Answer = Result<Json<Value>, Refusal>;

/// Every write takes JSON, which no page of another origin can send without asking first.
pub(super) fn routes(recovery: Recovery) -> Router {
    Router::new()
        .route("/group", get(group))
        .route("/overview", get(overview))
        .route("/holds", get(holds))
        .route("/letters", post(list))
        .route("/letters/{id}", get(letter))
        .route("/letters/{id}/check", post(check))
        .route("/letters/{id}/edit", post(edit))
        .route("/jobs", post(preview))
        .route("/jobs/{id}", get(job))
        .route("/jobs/{id}/start", post(start))
        .route("/jobs/{id}/stop", post(stop))
        .with_state(Arc::new(App { recovery, jobs: Jobs::default() }))
}

async fn answer(
    app: Arc<App>,
    work: impl FnOnce(&App) -> Result<Value> + Send + 'static,
) -> Answer {
    let done = tokio::task::spawn_blocking(move || work(&app)).await;
    done.unwrap_or_else(|panic| Err(Error::Io(panic.into()))).map(Json).map_err(|error| {
        let status = match error {
            Error::Refused(_) => StatusCode::BAD_REQUEST,
            Error::Unknown(_) => StatusCode::NOT_FOUND,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Refusal(status, error.to_string())
    })
}

async fn group(Shared(app): Shared<Arc<App>>) -> Json<Value> {
    Json(json!({ "name": app.recovery.group(), "holds_keys": app.recovery.client.holds_keys() }))
}

async fn holds(Shared(app): Shared<Arc<App>>) -> Answer {
    answer(app, |app| Ok(json!(app.recovery.holds(PAGE)?))).await
}

#[derive(Deserialize)]
struct OfState {
    state: Option<State>,
}

async fn overview(Shared(app): Shared<Arc<App>>, Query(asked): Query<OfState>) -> Answer {
    answer(app, move |App { recovery, .. }| {
        let state = asked.state.unwrap_or(State::PendingReview);
        Ok(json!({
            "summary": recovery.summary(&Selection { states: vec![state], ..Selection::default() })?,
            "timeline": recovery.timeline(state)?,
        }))
    })
    .await
}

#[derive(Deserialize)]
struct Listing {
    selection: Selection,
    after: Option<Cursor>,
}

async fn list(Shared(app): Shared<Arc<App>>, Json(asked): Json<Listing>) -> Answer {
    answer(app, move |App { recovery, .. }| {
        let page = recovery.page(&asked.selection, asked.after, PAGE)?;
        let row = |letter: &Letter| {
            let key = letter
                .record
                .key()
                .map(|key| String::from_utf8_lossy(&key[..key.len().min(LONGEST_KEY)]));
            let mut row = json!(letter.brief());
            row["key"] = json!(key);
            row
        };
        Ok(json!({ "letters": Vec::from_iter(page.letters.iter().map(row)), "next": page.next }))
    })
    .await
}

/// The pages neither show nor edit a frame.
async fn letter(Shared(app): Shared<Arc<App>>, Path(id): Path<i64>) -> Answer {
    answer(app, move |App { recovery, .. }| {
        let (mut letter, history) = recovery.letter(id)?;
        let frame = letter.frame().to_vec();
        if let Some(json) = letter.record.value_bytes().filter(|_| !frame.is_empty()) {
            letter.record.set_value(&json[frame.len()..]);
            letter.correction = letter.correction.map(|value| value.trim_prefix(&*frame).into());
        }
        let schema_id = frame.last_chunk().map(|id| u32::from_be_bytes(*id));
        Ok(json!({ "letter": letter.whole(), "history": history, "schema_id": schema_id }))
    })
    .await
}

#[derive(Deserialize)]
struct Form {
    value: Option<String>,
    #[serde(default)]
    who: String,
    why: Option<String>,
    #[serde(default)]
    force: bool,
    rate: Option<f64>,
}

impl Form {
    fn act(&self) -> Act {
        let who = Some(self.who.trim())
            .filter(|who| !who.is_empty())
            .map(|who| format!("{who} (console)"));
        Act {
            who: who.unwrap_or_default(),
            why: self.why.clone(),
            force: self.force,
            rate: self.rate,
        }
    }

    fn value_for(&self, letter: &Letter) -> Option<Vec<u8>> {
        self.value.as_ref().map(|value| [letter.frame(), value.as_bytes()].concat())
    }
}

fn verdict(decision: Result<Screening, Failure>) -> Value {
    match decision {
        Ok(Screening::Pass) => json!({ "verdict": "pass" }),
        Ok(Screening::Skip) => json!({ "verdict": "skip" }),
        Err(why) => {
            json!({ "verdict": "reject", "class": why.class_name(), "message": why.to_string() })
        }
    }
}

async fn check(
    Shared(app): Shared<Arc<App>>,
    Path(id): Path<i64>,
    Json(form): Json<Form>,
) -> Answer {
    answer(app, move |App { recovery, .. }| {
        let (letter, _) = recovery.letter(id)?;
        recovery.check(&letter, form.value_for(&letter).as_deref()).map(verdict)
    })
    .await
}

async fn edit(
    Shared(app): Shared<Arc<App>>,
    Path(id): Path<i64>,
    Json(form): Json<Form>,
) -> Answer {
    answer(app, move |App { recovery, .. }| {
        let value = form.value_for(&recovery.letter(id)?.0);
        let value = value.ok_or_else(|| Error::Refused("an edit needs a value".into()))?;
        recovery.edit(id, &value, &form.act()).map(|()| json!({}))
    })
    .await
}

#[derive(Deserialize)]
struct Plan {
    action: Kind,
    selection: Selection,
}

async fn preview(Shared(app): Shared<Arc<App>>, Json(plan): Json<Plan>) -> Answer {
    answer(app, move |App { recovery, jobs }| {
        let id = jobs.preview(recovery, plan.action, plan.selection)?;
        Ok(json!({ "id": id, "needs_force": recovery.needs_force }))
    })
    .await
}

async fn job(Shared(app): Shared<Arc<App>>, Path(id): Path<u32>) -> Answer {
    answer(app, move |app| Ok(json!(*app.jobs.get(id)?.report.lock()))).await
}

async fn start(
    Shared(app): Shared<Arc<App>>,
    Path(id): Path<u32>,
    Json(form): Json<Form>,
) -> Answer {
    answer(app, move |app| app.jobs.get(id)?.start(&app.recovery, form.act()).map(|()| json!({})))
        .await
}

async fn stop(Shared(app): Shared<Arc<App>>, Path(id): Path<u32>, Json(_): Json<Value>) -> Answer {
    answer(app, move |app| app.jobs.get(id).map(|job| job.stop()).map(|()| json!({}))).await
}
