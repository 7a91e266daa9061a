//! Real Chromium, driven over WebDriver.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{DIR, Output, Process, eventually, sandbox};

pub const PROGRAMS: [&str; 2] = ["chromium", "chromedriver"];
const DRIVER: &str = "http://127.0.0.1:9515";

pub struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start() -> Self {
        let driver = Process::start(
            Command::new("chromedriver").arg("--port=9515"),
            format!("{DIR}/driver.log").into(),
        );
        driver.wait_for_log("started successfully");
        // All that runs in the lab is its root, and Chromium's own sandbox refuses that.
        let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-dev-shm-usage \
                     --disable-background-networking --disable-component-update --disable-sync --hide-scrollbars";
        let options = json!({"binary": sandbox::find_program("chromium"), "args": flags.split(' ').collect::<Vec<_>>()});
        let wanted = json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}, "acceptInsecureCerts": true});
        let made = post("/session", json!({"capabilities": {"alwaysMatch": wanted}})).unwrap();
        Self {
            session: format!("/session/{}", made["sessionId"].as_str().unwrap()),
            _driver: driver,
        }
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url})).unwrap();
    }

    /// As a user does, who agrees to send the last form again.
    pub fn reload(&self) {
        self.call("/refresh", json!({})).unwrap();
    }

    pub fn script(&self, expression: &str) -> Value {
        self.call(
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
        .unwrap_or_default()
    }

    /// Waits until the text of the element that `selector` finds contains `part`.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, part: &str) {
        let text = || {
            self.script(&format!(
                "document.querySelector({})?.innerText",
                json!(selector)
            ))
        };
        eventually(&format!("{selector} says {part:?}"), || {
            text().as_str().filter(|text| text.contains(part)).map(drop)
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    #[track_caller]
    pub fn type_into(&self, selector: &str, text: &str) {
        self.act_on(selector, "value", json!({"text": text}));
    }

    /// Makes it a browser that is signed in nowhere.
    pub fn forget_cookies(&self) {
        self.devtools("Network.clearBrowserCookies", json!({}));
    }

    /// Says yes to what the page asks.
    pub fn confirm(&self) {
        self.call("/alert/accept", json!({})).unwrap();
    }

    /// Failed loads, script errors and what the content security policy refused, since it was last asked.
    pub fn errors(&self) -> Vec<Value> {
        let log = self.call("/se/log", json!({"type": "browser"})).unwrap();
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE")
            .cloned()
            .collect()
    }

    pub fn set_screen(&self, width: u32, scheme: &str) {
        let size = json!({"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    /// A PNG of the page, or of the top of a long one.
    pub fn screenshot(&self) -> Vec<u8> {
        let clip = self
            .script("{x: 0, y: 0, scale: 1, width: innerWidth, height: Math.min(1300, document.body.scrollHeight)}");
        let shot = self.devtools(
            "Page.captureScreenshot",
            json!({"captureBeyondViewport": true, "clip": clip}),
        );
        BASE64_STANDARD
            .decode(shot["data"].as_str().unwrap())
            .unwrap()
    }

    /// Retries, since the element may not be there yet, or may be replaced at that moment.
    #[track_caller]
    fn act_on(&self, selector: &str, action: &str, body: Value) {
        eventually(&format!("{selector} takes a {action}"), || {
            let found = self
                .call(
                    "/element",
                    json!({"using": "css selector", "value": selector}),
                )
                .ok()?;
            // As a person would, since a bar that sticks to the screen's edge may cover it.
            let scroll = json!({"script": "arguments[0].scrollIntoView({block: 'nearest'})", "args": [found]});
            self.call("/execute/sync", scroll).ok()?;
            self.call(
                &format!(
                    "/element/{}/{action}",
                    found.as_object()?.values().next()?.as_str()?
                ),
                body.clone(),
            )
            .ok()
        });
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": command, "params": parameters}),
        )
        .unwrap()
    }

    fn call(&self, path: &str, body: Value) -> Result<Value, Value> {
        post(&format!("{}{path}", self.session), body)
    }
}

fn post(path: &str, body: Value) -> Result<Value, Value> {
    let arguments = [
        "--silent",
        "--max-time",
        "120",
        "--data-binary",
        &body.to_string(),
        &format!("{DRIVER}{path}"),
    ];
    let answer =
        serde_json::from_str::<Value>(&Output::of(Command::new("curl").args(arguments)).ok())
            .unwrap()["value"]
            .take();
    if answer.get("error").is_some() {
        Err(answer)
    } else {
        Ok(answer)
    }
}
