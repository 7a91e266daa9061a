//! Gives a machine in maintenance mode its first config.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::Endpoint;

use crate::messages::machine_service_client::MachineServiceClient;
use crate::messages::{ApplyConfigurationRequest, ApplyMode};
use crate::{API_PORT, crypto};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("Talos's maintenance API does not answer at 127.0.0.1:{API_PORT}: {0}")]
    Unreachable(String),
    #[error("Talos refused the config: {0}")]
    Refused(String),
}

/// Applies `config` to this machine.
///
/// Talos closes the port as it takes a config, so a lost reply counts as success. The proof is what it does next.
pub async fn apply(config: Vec<u8>) -> Result<(), ApplyError> {
    let unreachable = |cause: &dyn Error| ApplyError::Unreachable(root(cause).to_string());
    let endpoint = Endpoint::from_static("https://127.0.0.1:50000")
        .connect_timeout(TIMEOUT)
        .timeout(TIMEOUT);
    let connector = tower::service_fn(|_| async { connect().await.map(TokioIo::new) });
    let channel = endpoint
        .connect_with_connector(connector)
        .await
        .map_err(|cause| unreachable(&cause))?;

    let request = ApplyConfigurationRequest {
        data: config,
        mode: ApplyMode::Auto.into(),
        dry_run: false,
    };
    match MachineServiceClient::new(channel)
        .apply_configuration(request)
        .await
    {
        Err(status) if status.source().is_none() => {
            Err(ApplyError::Refused(status.message().into()))
        }
        _ => Ok(()),
    }
}

fn root(cause: &dyn Error) -> &dyn Error {
    cause.source().map_or(cause, root)
}

async fn connect() -> io::Result<TlsStream<TcpStream>> {
    let mut config = ClientConfig::builder_with_provider(Arc::new(crypto()))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let tcp = TcpStream::connect((Ipv4Addr::LOCALHOST, API_PORT)).await?;
    TlsConnector::from(Arc::new(config))
        .connect(Ipv4Addr::LOCALHOST.into(), tcp)
        .await
}

/// In maintenance mode Talos makes up a certificate at each boot. The server is trusted because it is on loopback, on a
/// machine that has run no workload yet.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = crypto()
            .signature_verification_algorithms
            .supported_schemes();
        // Talos has signed with P-521, which ring cannot check and we need not.
        schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        schemes
    }
}
