//! Runs commands in a guest through QEMU's guest agent, so that a test needs no way in over the network.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::PATIENCE;
use crate::{Output, eventually, within};

pub struct GuestAgent(BufReader<UnixStream>);

impl GuestAgent {
    pub fn connect(socket: &Path) -> Self {
        let stream = eventually("QEMU listens", || UnixStream::connect(socket).ok());
        stream
            .set_read_timeout(Some(Duration::from_secs(5)))
            .unwrap();
        let mut agent = Self(BufReader::new(stream));
        within(PATIENCE, "the guest has booted", || {
            agent.call("guest-ping", json!({}))
        });
        agent.0.get_ref().set_read_timeout(Some(PATIENCE)).unwrap();
        agent
    }

    pub fn run(&mut self, script: &str) -> Output {
        let command = json!({"path": "/bin/bash", "arg": ["-ec", script], "capture-output": true});
        let started = self.call("guest-exec", command).expect("the guest answers");
        let ended = within(PATIENCE, &format!("the guest has run {script:?}"), || {
            self.call("guest-exec-status", started.clone())
                .filter(|status| status["exited"] == true)
        });
        let text = |name: &str| {
            let bytes = BASE64_STANDARD
                .decode(ended[name].as_str().unwrap_or_default())
                .unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Output {
            code: ended["exitcode"].as_i64().map(|code| code as i32),
            stdout: text("out-data"),
            stderr: text("err-data"),
        }
    }

    /// Late answers to earlier calls are skipped.
    fn call(&mut self, command: &str, arguments: Value) -> Option<Value> {
        let id = fastrand::u32(..);
        let request = json!({"execute": command, "arguments": arguments, "id": id});
        self.0
            .get_ref()
            .write_all(format!("{request}\n").as_bytes())
            .unwrap();
        let mut replies = (&mut self.0)
            .lines()
            .map_while(Result::ok)
            .filter_map(|line| line.parse::<Value>().ok());
        let mut reply = replies.find(|reply| reply["id"] == id)?;
        assert!(reply["error"].is_null(), "{reply}");
        Some(reply["return"].take())
    }
}
