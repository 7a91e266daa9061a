//! "Pulls" an image: curl downloads its manifest and its layer, from where the config says.

use std::time::{Duration, Instant};

use super::system::{Phase, System};

/// Stands in for the 20 minutes after which Talos stops pulling an image. It must outlast the tunnel's start,
/// or no reboot would help.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

/// One service's attempts to pull its image.
#[derive(Default)]
pub struct Pulls {
    failing_since: Option<Instant>,
    pub has_given_up: bool,
}

pub fn tag(image: &str) -> Option<&str> {
    Some(
        image
            .split('@')
            .next()?
            .rsplit('/')
            .next()?
            .split_once(':')?
            .1,
    )
}

pub fn has(system: &System, image: &str) -> bool {
    let status = system.status();
    status.has_images || status.pulled.iter().any(|pulled| pulled == image)
}

pub fn pull(system: &System, image: &str, seconds_to_connect: u64) -> Result<(), String> {
    if has(system, image) {
        return Ok(());
    }
    let (registry, name) = match image.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) => (first, rest),
        _ => ("docker.io", image),
    };
    let repository = name.split([':', '@']).next().unwrap();
    let fetch = |object: &str, options: &str| {
        let url = format!(
            "{}/v2/{repository}/{object}?ns={registry}",
            endpoint(system, registry)
        );
        let output = system.host.curl(&format!(
            "--location --max-time 30 --connect-timeout {seconds_to_connect} {options} '{url}'"
        ));
        match output.succeeded() {
            true => Ok(output.stdout),
            false => Err(format!(
                "failed to pull image {image:?}: {}",
                output.stderr.trim()
            )),
        }
    };
    let manifest: serde_json::Value =
        fetch(&format!("manifests/{}", tag(image).unwrap_or("latest")), "")?
            .parse()
            .unwrap();
    fetch(
        &format!(
            "blobs/{}",
            manifest["layers"][0]["digest"].as_str().unwrap()
        ),
        "--output /dev/null",
    )?;
    system.status().pulled.push(image.into());
    Ok(())
}

/// The first endpoint of the registry's own mirror or of the one for all, and otherwise the registry. There is no fall-back.
fn endpoint(system: &System, registry: &str) -> String {
    let config = system.config();
    let of = |name| {
        config
            .at("machine.registries.mirrors")?
            .get(name)?
            .get("endpoints")?
            .items()
            .first()?
            .text()
            .ok()
    };
    of(registry)
        .or(of("*"))
        .map_or_else(|| format!("https://{registry}"), Into::into)
}

impl Pulls {
    /// Makes one attempt to pull `image`. The longer attempts have failed, the longer the pause between them.
    pub fn get(&mut self, system: &System, image: &str) -> Result<(), String> {
        if has(system, image) {
            return Ok(());
        }
        let failing_for = self
            .failing_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        system.pause((failing_for / 5).min(Duration::from_secs(1)));
        let outcome = pull(system, image, (failing_for.as_secs() / 3).clamp(1, 4));
        self.failing_since = outcome
            .is_err()
            .then(|| self.failing_since.unwrap_or_else(Instant::now));
        self.has_given_up =
            outcome.is_err() && failing_for > GIVE_UP_AFTER && system.status().gives_up;
        outcome
    }

    /// Whether the service has its images. If not, its state says why.
    pub fn prepare(&mut self, system: &System, service: &'static str, images: &[&str]) -> bool {
        if self.has_given_up {
            return false;
        }
        if self.failing_since.is_none() && !images.iter().all(|image| has(system, image)) {
            system.report(service, Phase::Preparing, "Running pre state");
        }
        let Err(why) = images.iter().try_for_each(|image| self.get(system, image)) else {
            return true;
        };
        match self.has_given_up {
            true => system.report(
                service,
                Phase::Failed,
                format!("Failed to run pre stage: {why}"),
            ),
            false => system.report(service, Phase::Preparing, why),
        }
        false
    }
}
