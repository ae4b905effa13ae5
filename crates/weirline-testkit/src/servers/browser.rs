//! Real Chromium, driven through ChromeDriver.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command};

use base64::Engine as _;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{Process, when_gone};
use super::{free_port, wait_for, wait_until};

/// A headless browser with one window, which reaches nothing but loopback.
pub struct Browser {
    client: reqwest::blocking::Client,
    session: String,
    janitor: Child,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    /// Starts `chromedriver` from the `PATH`.
    pub fn start() -> Self {
        let (port, profile) = (free_port(), TempDir::new().expect("a temporary folder"));
        let driver = Process::start(Command::new("chromedriver").arg(format!("--port={port}")));
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .timeout(None)
            .build()
            .expect("a client");
        let url = format!("http://127.0.0.1:{port}");
        wait_until("chromedriver", || client.get(format!("{url}/status")).send().is_ok());

        let mut flags = Vec::from_iter(
            "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync \
             disable-component-update disable-dev-shm-usage no-proxy-server window-size=1280,1000"
                .split(' ')
                .map(|flag| format!("--{flag}")),
        );
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        // Chromium will not start its sandbox as root.
        flags.extend(
            (profile.path().metadata().expect("the folder").uid() == 0)
                .then(|| "--no-sandbox".into()),
        );
        let options = json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let body = json!({ "capabilities": { "alwaysMatch": options } });
        let made =
            send(&client, Method::POST, &format!("{url}/session"), &body).expect("a browser");
        Self {
            session: format!("{url}/session/{}", made["sessionId"].as_str().expect("an id")),
            janitor: when_gone("kill \"$1\"", made["capabilities"]["goog:processID"].to_string()),
            client,
            _driver: driver,
            _profile: profile,
        }
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        send(&self.client, Method::POST, &format!("{}/{path}", self.session), &body)
    }

    /// Goes to a page.
    pub fn open(&self, url: &str) {
        self.post("url", json!({ "url": url })).expect("a page");
    }

    /// The value of a JavaScript expression.
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .expect(expression)
    }

    /// Waits until an element that `selector` finds shows `text`.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        let (selector, text) = (json!(selector), json!(text));
        let shows = format!(
            "[...document.querySelectorAll({selector})].some(it => (it.innerText ?? '').includes({text}))"
        );
        wait_until(&format!("{text} in {selector}"), || self.evaluate(&shows) == true);
    }

    /// Tries until the element is there and takes it, as a page may be drawn anew meanwhile.
    #[track_caller]
    fn act_on(&self, selector: &str, action: &str, body: &Value) {
        wait_for(selector, || {
            let found =
                self.post("element", json!({ "using": "css selector", "value": selector })).ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.post(&format!("element/{id}/{action}"), body.clone()).ok()
        });
    }

    /// Clicks an element.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act_on(selector, "click", &json!({}));
    }

    /// Replaces the text in a field by typing. A line break is the Enter key.
    #[track_caller]
    pub fn type_into(&self, selector: &str, text: &str) {
        self.act_on(
            selector,
            "value",
            &json!({ "text": format!("\u{e009}a\u{e000}\u{e003}{text}") }),
        );
    }

    /// Presses keys, wherever the focus is. A line break is the Enter key.
    pub fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|way| json!({ "type": way, "value": key }));
        let strokes = Vec::from_iter(keys.replace('\n', "\u{e007}").chars().flat_map(stroke));
        self.post(
            "actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] }),
        )
        .expect("keys");
    }

    /// The errors that pages have logged since the last call.
    pub fn errors(&self) -> Vec<String> {
        let log = self.post("se/log", json!({ "type": "browser" })).expect("the log");
        log.as_array().into_iter().flatten().map(|entry| entry["message"].to_string()).collect()
    }

    /// Saves a picture of the window as `name`.png, if `WEIRLINE_TEST_SCREENSHOTS` names a folder.
    pub fn screenshot(&self, name: &str) {
        let Some(folder) = std::env::var_os("WEIRLINE_TEST_SCREENSHOTS") else { return };
        let shot =
            send(&self.client, Method::GET, &format!("{}/screenshot", self.session), &Value::Null);
        let png = base64::engine::general_purpose::STANDARD
            .decode(shot.expect("a picture").as_str().unwrap_or_default());
        std::fs::write(Path::new(&folder).join(format!("{name}.png")), png.expect("Base64"))
            .expect("a file");
    }
}

fn send(
    client: &reqwest::blocking::Client,
    method: Method,
    url: &str,
    body: &Value,
) -> Result<Value, String> {
    let request = client.request(method, url).body(if body.is_null() {
        String::new()
    } else {
        body.to_string()
    });
    let answer = request.send().map_err(|error| error.to_string())?;
    let (is_ok, text) = (answer.status().is_success(), answer.text().unwrap_or_default());
    let value = serde_json::from_str::<Value>(&text).ok().filter(|_| is_ok);
    value.map(|mut all| all["value"].take()).ok_or(text)
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let page = self.post(
                "execute/sync",
                json!({ "script": "return document.body.innerText", "args": [] }),
            );
            eprintln!(
                "the page showed: {page:?}\n{:?}",
                self.post("se/log", json!({ "type": "browser" }))
            );
        }
        let _ = send(&self.client, Method::DELETE, &self.session, &Value::Null);
        let _ = self.janitor.kill();
        let _ = self.janitor.wait();
    }
}
