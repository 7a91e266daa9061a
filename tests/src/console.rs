//! `postern console`, and curl as a browser for it.

use std::process::Command;

use crate::{DIR, Lab, Output, Process, eventually};

pub struct Console {
    /// The console's URL, with no path.
    pub url: String,
    pub link: String,
    jar: String,
    _process: Process,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Console {
    /// `name` is for its log and its cookies.
    pub fn start(lab: &Lab, name: &str, flags: &str) -> Self {
        let process = lab.start_cli(name, &format!("console --no-open {flags}"));
        let link = eventually("it prints a link", || {
            Some(process.log().split_once('\n')?.0.to_owned())
        });
        let url = link
            .split_once("/sign-in")
            .unwrap_or_else(|| panic!("{link}"))
            .0
            .into();
        Self {
            url,
            link,
            jar: format!("{DIR}/{name}.cookies"),
            _process: process,
        }
    }

    pub fn sign_in(&self) -> Answer {
        self.get(&self.link[self.url.len()..])
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send(path, &[])
    }

    pub fn post(&self, path: &str, form: &str) -> Answer {
        self.send(
            path,
            &["--header", &format!("Origin: {}", self.url), "--data", form],
        )
    }

    /// Requests `path`, passing `options` to curl.
    pub fn send(&self, path: &str, options: &[&str]) -> Answer {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--include",
            "--max-time",
            "60",
            "--cookie",
            &self.jar,
            "--cookie-jar",
            &self.jar,
        ]);
        let text = Output::of(curl.args(options).arg(format!("{}{path}", self.url))).stdout;
        let (head, body) = text
            .split_once("\r\n\r\n")
            .unwrap_or_else(|| panic!("no answer for {path}"));
        Answer {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.into(),
            body: body.into(),
        }
    }
}
