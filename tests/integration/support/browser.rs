//! Headless Chromium, through WebDriver. It can resolve no name, so it stays on loopback.

use std::process::Command;

use serde_json::{Value, json};

use super::process::Process;
use super::{client, eventually, needs, post};

pub(crate) struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub(crate) fn start() -> Option<Self> {
        let mut command = Command::new(needs::installed("chromedriver", "chromium-driver")?);
        let driver = Process::start(command.arg("--port=0").env("HOME", "."), &[]);
        let port = eventually(|| {
            let said = driver.read("stdout");
            let rest =
                said.split_once("successfully on port ").and_then(|own| own.1.split_once('.'));
            rest.map(|(port, _)| port.to_owned()).ok_or(said.clone())
        });
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,1000",
        ];
        let wanted = json!({
            "goog:chromeOptions": { "args": arguments },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        });
        let opened = browser.call("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        Some(browser)
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let (status, answer) =
            post(&format!("{}{path}", self.session), &[], body.to_string().as_bytes());
        let mut answer: Value = serde_json::from_slice(&answer).unwrap();
        assert_eq!(status, 200, "{path}: {answer}");
        answer["value"].take()
    }

    pub(crate) fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url }));
    }

    #[track_caller]
    pub(crate) fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Waits until the element shows each of `parts`. Any run of white space counts as one space.
    #[track_caller]
    pub(crate) fn shows(&self, selector: &str, parts: &[&str]) {
        eventually(|| {
            let text =
                self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
            let text =
                text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
            parts
                .iter()
                .find(|part| !text.contains(**part))
                .map_or(Ok(()), |part| Err((*part, text.clone())))
        });
    }

    /// Clicks with the mouse, this far from an element's top left corner.
    pub(crate) fn click(&self, selector: &str, (right, down): (i64, i64)) {
        let corner = self.evaluate(&format!(
            "document.querySelector({}).getBoundingClientRect()",
            json!(selector)
        ));
        let [x, y] = [("x", right), ("y", down)]
            .map(|(axis, more)| corner[axis].as_f64().unwrap() as i64 + more);
        let actions = json!([
            { "type": "pointerMove", "x": x, "y": y },
            { "type": "pointerDown", "button": 0 },
            { "type": "pointerUp", "button": 0 },
        ]);
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }

    /// Types into whatever has the focus.
    pub(crate) fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|way| json!({ "type": way, "value": key })));
        let actions: Vec<_> = strokes.collect();
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }),
        );
    }

    /// No script has failed, and nothing was refused by the page's policy or could not be loaded.
    #[track_caller]
    pub(crate) fn assert_no_errors(&self) {
        assert_eq!(self.call("/se/log", json!({ "type": "browser" })), json!([]));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        client().delete(&self.session).call().ok();
    }
}
