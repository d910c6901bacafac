//! Headless Chromium, driven through WebDriver. Name resolution is off, so the browser stays on
//! loopback.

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
            let stdout = driver.read("stdout");
            let after = stdout.split_once("successfully on port ").map(|(_, after)| after);
            match after.and_then(|after| after.split_once('.')) {
                Some((port, _)) => Ok(port.to_owned()),
                None => Err(stdout),
            }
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

    /// Waits until the element at the CSS `selector` shows each of `parts`. Any run of white space
    /// counts as one space.
    #[track_caller]
    pub(crate) fn shows(&self, selector: &str, parts: &[&str]) {
        eventually(|| {
            let text =
                self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)));
            let text =
                text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
            match parts.iter().find(|part| !text.contains(**part)) {
                Some(missing) => Err((*missing, text)),
                None => Ok(()),
            }
        });
    }

    /// Clicks with the mouse, at an offset in pixels from an element's top left corner.
    pub(crate) fn click(&self, selector: &str, (right, down): (i64, i64)) {
        let corner = self.evaluate(&format!(
            "document.querySelector({}).getBoundingClientRect()",
            json!(selector)
        ));
        let x = corner["x"].as_f64().unwrap() as i64 + right;
        let y = corner["y"].as_f64().unwrap() as i64 + down;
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

    /// Types `keys` into the element that has the focus.
    pub(crate) fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|event| json!({ "type": event, "value": key }))
        });
        let actions: Vec<_> = strokes.collect();
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }),
        );
    }

    /// Asserts that the browser's console has no error: no failed script, no resource that failed
    /// to load, and nothing blocked by the page's content security policy.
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
