//! Pushes Postern's extension to a registry, and looks up Sidero's official extensions.

use std::error::Error as _;
use std::io::Read;
use std::time::Duration;

use docker_credential::DockerCredential;
use flate2::read::GzDecoder;
use oci_client::client::{Client, ClientConfig, ClientProtocol, linux_amd64_resolver};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, RegistryOperation};
use postern_talos::Version;
use postern_talos::yaml::closest;

use crate::{Error, Extension};

/// The official extensions that suit one version of Talos, each as a reference with its digest.
pub struct Catalogue(Vec<String>);

/// Pushes with the credentials from `docker login` or `podman login`, and returns the image reference with its digest.
pub async fn push(extension: &Extension, to: &str) -> Result<String, Error> {
    let (client, image, credentials) = connect(to)?;
    let push = async {
        client
            .auth(&image, &credentials, RegistryOperation::Push)
            .await?;
        for blob in [&extension.layer, &extension.config] {
            client
                .push_blob(&image, blob.bytes.clone(), &blob.digest())
                .await?;
        }
        let media_type = extension
            .manifest
            .media_type
            .parse()
            .expect("a media type is a header's value");
        client
            .push_manifest_raw(&image, extension.manifest.bytes.clone(), media_type)
            .await
    };
    push.await
        .map_err(|cause| failed(&format!("cannot push {image}"), &cause))?;
    Ok(format!(
        "{}/{}@{}",
        image.registry(),
        image.repository(),
        extension.digest()
    ))
}

impl Catalogue {
    pub async fn fetch(registry: &str, talos: &Version) -> Result<Self, Error> {
        let (client, image, credentials) =
            connect(&format!("{registry}/siderolabs/extensions:{talos}"))?;
        let pull = async {
            let mut layers = Vec::new();
            for layer in client
                .pull_image_manifest(&image, &credentials)
                .await?
                .0
                .layers
            {
                let mut bytes = Vec::new();
                client.pull_blob(&image, &layer, &mut bytes).await?;
                layers.push(bytes);
            }
            Ok(layers)
        };
        let layers = pull
            .await
            .map_err(|cause| failed(&format!("cannot pull {image}"), &cause))?;
        let list = layers
            .iter()
            .rev()
            .find_map(|layer| extension_list_in(layer));
        let list =
            list.ok_or_else(|| Error::Failed(format!("{image} holds no list of extensions")))?;
        Ok(Self(
            list.lines()
                .map(|line| line.replacen("ghcr.io", registry, 1))
                .collect(),
        ))
    }

    pub fn find(&self, name: &str) -> Result<String, Error> {
        let names: Vec<&str> = self.0.iter().map(|image| name_of(image)).collect();
        let advice = || {
            closest(name, &names)
                .map(|near| format!("; did you mean `{near}`?"))
                .unwrap_or_default()
        };
        let found = self.0.iter().find(|image| name_of(image) == name).cloned();
        found.ok_or_else(|| {
            Error::Invalid(format!(
                "this Talos has no official extension {name:?}{}",
                advice()
            ))
        })
    }
}

/// The last part of a reference's path.
pub fn name_of(image: &str) -> &str {
    image
        .rsplit('/')
        .next()
        .and_then(|last| last.split([':', '@']).next())
        .unwrap_or_default()
}

fn extension_list_in(layer: &[u8]) -> Option<String> {
    let (mut archive, mut list) = (tar::Archive::new(GzDecoder::new(layer)), String::new());
    let is_list = |entry: &tar::Entry<'_, _>| {
        entry
            .path()
            .is_ok_and(|path| path.ends_with("image-digests"))
    };
    archive
        .entries()
        .ok()?
        .flatten()
        .find(is_list)?
        .take(1 << 20)
        .read_to_string(&mut list)
        .ok()
        .map(|_| list)
}

fn connect(reference: &str) -> Result<(Client, Reference, RegistryAuth), Error> {
    let image: Reference = reference.parse().map_err(|cause| {
        Error::Invalid(format!("{reference:?} is not an image reference: {cause}"))
    })?;
    let registry = image.registry();
    // Like docker and podman, use plain HTTP for a registry on this machine.
    let is_local =
        ["localhost", "127.0.0.1"].contains(&registry.split(':').next().unwrap_or_default());
    let key = if registry == "docker.io" {
        "https://index.docker.io/v1/"
    } else {
        registry
    };
    let credentials = match docker_credential::get_credential(key)
        .or_else(|_| docker_credential::get_podman_credential(registry))
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        _ => RegistryAuth::Anonymous,
    };
    let _ = postern_proto::crypto().as_ref().clone().install_default();
    let client = Client::try_from(ClientConfig {
        protocol: if is_local {
            ClientProtocol::Http
        } else {
            ClientProtocol::Https
        },
        // Amazon's registry refuses small chunks.
        use_monolithic_push: true,
        platform_resolver: Some(Box::new(linux_amd64_resolver)),
        connect_timeout: Some(Duration::from_secs(10)),
        read_timeout: Some(Duration::from_secs(120)),
        ..ClientConfig::default()
    });
    Ok((
        client.map_err(|cause| failed("cannot set up TLS", &cause))?,
        image,
        credentials,
    ))
}

fn failed(what: &str, cause: &OciDistributionError) -> Error {
    let innermost = std::iter::successors(cause.source(), |cause| (*cause).source()).last();
    Error::Failed(format!(
        "{what}: {}",
        innermost.map_or(cause.to_string(), ToString::to_string)
    ))
}
