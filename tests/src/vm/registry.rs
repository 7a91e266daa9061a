//! A real registry on the lab's internet, which only the tunnel reaches.

use std::fs;
use std::path::Path;

use crate::internet::REGISTRIES;
use crate::{Host, Lab, Output, Process};

pub const PROGRAMS: [&str; 3] = ["docker-registry", "skopeo", "umoci"];
pub const NAME: &str = "registry.example.com:5000";
/// The rule of a cluster file that allows it.
pub const RULE: &str = "{host: registry.example.com, ports: [5000]}";

pub struct Registry {
    host: Host,
    _server: Process,
}

impl Registry {
    pub fn start(lab: &Lab) -> Self {
        let host = lab.internet.host.clone();
        let config = format!(
            "version: 0.1\nlog: {{accesslog: {{disabled: true}}}}\nstorage: {{filesystem: {{rootdirectory: registry}}}}\n\
             http: {{addr: '{REGISTRIES}:5000'}}\n"
        );
        fs::write(host.path("registry.yaml"), config).unwrap();
        let server = host.start(
            "registry",
            host.command("docker-registry")
                .args(["serve", "registry.yaml"]),
        );
        server.wait_for_log("listening on");
        Self {
            host,
            _server: server,
        }
    }

    /// Makes an image of these files, each with its path inside, and pushes it as `repository:latest`.
    pub fn build(&self, repository: &str, files: &[(&Path, &str)], entrypoint: &[&str]) {
        let image = format!("built:{repository}");
        let umoci =
            |arguments: &[&str]| Output::of(self.host.command("umoci").args(arguments)).ok();
        if !self.host.path("built").exists() {
            umoci(&["init", "--layout", "built"]);
        }
        umoci(&["new", "--image", &image]);
        for (file, inside) in files {
            let file = file.canonicalize().unwrap();
            umoci(&[
                "insert",
                "--rootless",
                "--image",
                &image,
                file.to_str().unwrap(),
                inside,
            ]);
        }
        let words = entrypoint
            .iter()
            .flat_map(|word| ["--config.entrypoint", word]);
        umoci(&Vec::from_iter(
            ["config", "--image", &image].into_iter().chain(words),
        ));
        self.push(&format!("oci:{image}"), &format!("{repository}:latest"));
    }

    /// `source` is as skopeo names it.
    pub fn push(&self, source: &str, name: &str) {
        let mut skopeo = self.host.command("skopeo");
        skopeo.args([
            "--insecure-policy",
            "copy",
            "--quiet",
            "--dest-tls-verify=false",
            source,
        ]);
        Output::of(skopeo.arg(format!("docker://{REGISTRIES}:5000/{name}"))).ok();
    }
}
