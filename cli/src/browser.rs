//! Opens the user's browser, and takes the one request with which a provider sends it back.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use postern_proto::LOGIN_CALLBACK;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::output::note;

const REQUEST_LIMIT: u64 = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub fn open(url: &str) {
    let opener = if cfg!(target_os = "macos") {
        "open"
    } else {
        "xdg-open"
    };
    // The opener would also start a program for any other kind of address.
    let is_a_page = url.starts_with("https://") || url.starts_with("http://");
    let mut open = tokio::process::Command::new(opener);
    open.arg(url).stdout(Stdio::null()).stderr(Stdio::null());
    if is_a_page && open.spawn().is_err() {
        note(&format!("There is no {opener} here, so open it yourself."));
    }
}

pub struct Callback {
    pub query: String,
    stream: TcpStream,
}

impl Callback {
    /// A browser also opens connections that it does not use, and asks for icons.
    pub async fn wait(listener: &TcpListener) -> io::Result<Self> {
        let mut requests = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => {
                    requests.spawn(tokio::time::timeout(REQUEST_TIMEOUT, Self::read(accepted?.0)));
                }
                Some(read) = requests.join_next() => {
                    if let Ok(Ok(Some(callback))) = read {
                        return Ok(callback);
                    }
                }
            }
        }
    }

    pub async fn answer(mut self, text: &str) {
        let length = text.len();
        let response = format!(
            "HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{text}"
        );
        let _ = self.stream.write_all(response.as_bytes()).await;
    }

    async fn read(mut stream: TcpStream) -> Option<Self> {
        let mut lines = BufReader::new((&mut stream).take(REQUEST_LIMIT)).lines();
        let first = lines.next_line().await.ok()??;
        while !lines.next_line().await.ok()??.is_empty() {}
        let (path, query) = first.split(' ').nth(1)?.split_once('?')?;
        (path == LOGIN_CALLBACK).then(|| Self {
            query: query.into(),
            stream,
        })
    }
}
