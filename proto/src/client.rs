//! Calling a hub.

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use postern_os::text::printable;
use rustls::ClientConfig;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::{HUB_NAME, Pin};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call waits for its answer to begin. A stream may then last for ever.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot reach the hub at {address}: {cause}")]
    Unreachable { address: String, cause: String },
    #[error(
        "the server at {address} does not have the pin {pin}, so it is not the hub or the pin is wrong"
    )]
    WrongPin { address: String, pin: Pin },
}

/// Opens one connection. It is not reopened: when it breaks, connect again.
pub async fn connect(address: &str, pin: Pin) -> Result<Channel, ConnectError> {
    let unreachable = |cause: &dyn Display| ConnectError::Unreachable {
        address: address.into(),
        cause: cause.to_string(),
    };
    match tokio::time::timeout(CONNECT_TIMEOUT, async {
        connect_over(TcpStream::connect(address).await?, pin).await
    })
    .await
    {
        Ok(Ok(channel)) => Ok(channel),
        Ok(Err(cause)) => Err(
            match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => ConnectError::WrongPin {
                    address: address.into(),
                    pin,
                },
                _ => unreachable(&cause),
            },
        ),
        Err(_) => Err(unreachable(&format_args!(
            "no answer in {} s",
            CONNECT_TIMEOUT.as_secs()
        ))),
    }
}

/// Connects to whichever of several hubs answers, starting from a random one.
pub async fn connect_any(addresses: &[impl Display], pin: Pin) -> Result<Channel, ConnectError> {
    connect_one_of(addresses, pin)
        .await
        .map(|(_, channel)| channel)
}

/// Like [`connect_any`], and also returns the address that answered.
pub async fn connect_one_of<A: Display>(
    addresses: &[A],
    pin: Pin,
) -> Result<(&A, Channel), ConnectError> {
    let mut result = Err(ConnectError::Unreachable {
        address: "no address".into(),
        cause: "none was given".into(),
    });
    let start = fastrand::usize(..addresses.len().max(1));
    for address in addresses.iter().cycle().skip(start).take(addresses.len()) {
        result = connect(&address.to_string(), pin)
            .await
            .map(|channel| (address, channel));
        if result.is_ok() {
            break;
        }
    }
    result
}

/// Why a call failed, in a line that is safe to print.
pub fn describe(status: &Status) -> String {
    match std::iter::successors(status.source(), |&cause| cause.source()).last() {
        Some(root) => format!("the connection to the hub broke: {root}"),
        None if status.message().is_empty() => format!("the hub answered: {}", status.code()),
        None => printable(status.message()),
    }
}

/// Puts a token on every call.
#[derive(Clone)]
pub struct Bearer(pub SecretString);

impl tonic::service::Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", self.0.expose_secret()))
            .map_err(|_| Status::unauthenticated("the token holds characters that no token has"))?;
        value.set_sensitive(true);
        request.metadata_mut().insert("authorization", value);
        Ok(request)
    }
}

/// Opens TLS to what the hub with this pin serves under `name`.
pub async fn secure(
    tcp: TcpStream,
    pin: Pin,
    name: &'static str,
    protocol: &[u8],
) -> io::Result<TlsStream<TcpStream>> {
    let mut config = ClientConfig::builder_with_provider(crate::crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(pin.verifier()))
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];

    tcp.set_nodelay(true)?;
    TlsConnector::from(Arc::new(config))
        .connect(name.try_into().map_err(io::Error::other)?, tcp)
        .await
}

/// Like [`connect`], for a caller that opens its own socket.
pub async fn connect_over(tcp: TcpStream, pin: Pin) -> io::Result<Channel> {
    let mut stream = Some(TokioIo::new(secure(tcp, pin, HUB_NAME, b"h2").await?));
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or_else(|| io::Error::other("closed")))
    });
    Endpoint::try_from(format!("https://{HUB_NAME}"))
        .map_err(io::Error::other)?
        .timeout(CALL_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_with_connector(once)
        .await
        .map_err(io::Error::other)
}
