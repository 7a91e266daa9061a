//! `console`. A browser cannot check the hub's pin, so it connects to a local proxy, which checks the pin for it.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use postern_os::random::random;
use postern_proto::v1::CreateConsoleLinkRequest;
use postern_proto::{CONSOLE_NAME, secure};
use tokio::net::{TcpListener, TcpStream};

use crate::failure::Outcome;
use crate::output::{lines, note};
use crate::{Global, browser, hub};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Command {
    /// Print the sign-in link without opening a browser
    #[arg(long)]
    no_open: bool,
    /// The loopback address of the local proxy to the hub [default: a free port, or no proxy if the hub has --tls-cert]
    #[arg(long, value_name = "IP:PORT", value_parser = loopback)]
    listen: Option<SocketAddr>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let link = global
            .hub()
            .await?
            .create_console_link(CreateConsoleLinkRequest {})
            .await?
            .into_inner();
        let hub = global.hub_config()?;
        if link.is_direct && self.listen.is_none() {
            return self.show_link(global, &format!("https://{}{}", hub.address(), link.path));
        }
        let address = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on TCP {address}"))?;
        let (mut host, port) = (
            listener.local_addr()?.to_string(),
            listener.local_addr()?.port(),
        );
        if self.listen.is_none() {
            // A browser sends a cookie to every port of a host, so use a host name that no other local server has.
            let label: String = random()[..8]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect();
            host = format!("postern-{label}.localhost:{port}");
            // A browser tries that name on IPv6 first.
            match TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await {
                Ok(second) => drop(tokio::spawn(serve(second, hub.clone()))),
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Err(cause.into()),
                Err(_) => {}
            }
        }
        self.show_link(global, &format!("http://{host}{}", link.path))?;
        note("The console stays open until Ctrl-C.");
        Ok(serve(listener, hub).await?)
    }

    fn show_link(&self, global: &Global, url: &str) -> Outcome {
        crate::output::make_private()?;
        global.show(&serde_json::json!({"url": url}), || lines([url]))?;
        note("That link signs one browser in, within 10 minutes.");
        if !self.no_open {
            browser::open(url);
        }
        Ok(())
    }
}

async fn serve(listener: TcpListener, hub: hub::Config) -> std::io::Result<()> {
    loop {
        tokio::spawn(proxy_to_hub(listener.accept().await?.0, hub.clone()));
    }
}

async fn proxy_to_hub(mut browser: TcpStream, hub: hub::Config) {
    let _ = browser.set_nodelay(true);
    let others = hub
        .addresses
        .iter()
        .map(String::as_str)
        .filter(|other| *other != hub.address());
    for address in [hub.address()]
        .into_iter()
        .chain(others)
        .collect::<Vec<_>>()
    {
        let connect = async {
            secure(
                TcpStream::connect(address).await?,
                hub.pin,
                CONSOLE_NAME,
                b"http/1.1",
            )
            .await
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
        {
            Ok(mut hub) => {
                return drop(tokio::io::copy_bidirectional(&mut browser, &mut hub).await);
            }
            Err(cause) => note(&format!("cannot reach the hub at {address}: {cause}")),
        }
    }
}

fn loopback(text: &str) -> anyhow::Result<SocketAddr> {
    let address: SocketAddr = text.parse()?;
    ensure!(
        address.ip().is_loopback(),
        "this part of the way is not encrypted, so it must stay on loopback"
    );
    Ok(address)
}
