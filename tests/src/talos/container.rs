//! Starts the agent from the unpacked extension, in a container like the one that Talos gives it.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use nix::sched::{CloneFlags, unshare};
use postern_talos::yaml;

use crate::{DIR, Host, Output, Process, sandbox};

/// The files that `postern image extension` adds to Talos's `/usr/local`.
static EXTENSION: LazyLock<String> = LazyLock::new(|| {
    let mut build = Command::new(sandbox::postern());
    build.args([
        "image",
        "extension",
        "--arch",
        std::env::consts::ARCH,
        "--output",
        "extension",
        "--agent",
    ]);
    Output::of(build.arg(sandbox::agent()).current_dir(DIR)).ok();
    let unpack = match sandbox::has_program("umoci") {
        true => "umoci raw unpack --rootless --image extension unpacked",
        false => {
            "mkdir unpacked; tar -xzf \"$(ls -S extension/blobs/sha256/* | head -n 1)\" -C unpacked"
        }
    };
    Output::of(Command::new("sh").args(["-ec", unpack]).current_dir(DIR)).ok();
    format!("{DIR}/unpacked/rootfs/usr/local")
});

/// The agent is the first process of its own PID namespace, on a read-only root that holds only what the image has for it.
pub fn start(host: &Host, environment: &[String]) -> Process {
    let (extension, name) = (&*EXTENSION, postern_talos::config::SERVICE);
    let service = yaml::parse_one(
        &fs::read_to_string(format!("{extension}/etc/containers/{name}.yaml")).unwrap(),
    )
    .unwrap();
    assert_eq!(service.required("name").unwrap().text().unwrap(), name);
    for dependency in service.required("depends").unwrap().items() {
        dependency
            .only_keys(&["path", "network", "configuration"])
            .expect("no other dependency is met in maintenance mode");
    }
    let container = service.required("container").unwrap();
    let text =
        |node: &yaml::Node, key: &str| node.required(key).unwrap().text().unwrap().to_owned();
    let (root, entrypoint) = (
        host.path("rootfs").display().to_string(),
        text(container, "entrypoint"),
    );

    let mut binds = Vec::<(std::path::PathBuf, String)>::new();
    for mount in container.required("mounts").unwrap().items() {
        let source = text(mount, "source");
        assert!(
            !source.starts_with("/var"),
            "/var is read-only before a full config"
        );
        let source = if source.starts_with("/dev/") {
            source.into()
        } else {
            host.path(&source[1..])
        };
        if !source.exists() {
            fs::create_dir_all(&source).unwrap();
        }
        binds.push((source, text(mount, "destination")));
    }
    let mut script = format!("mkdir -p {root}; mount -t tmpfs rootfs {root}; cd {root}\n");
    script += &format!("cp -r {extension}/lib/containers/{name}/. .\n");
    for (source, destination) in binds {
        let make = if source.is_dir() {
            "mkdir -p"
        } else {
            "install -D /dev/null"
        };
        script += &format!(
            "{make} .{destination}; mount --bind '{}' .{destination}\n",
            source.display()
        );
    }
    script += "mkdir proc; mount -t proc proc proc; mount --bind -o ro proc/sys proc/sys; mount -o remount,bind,ro \"$PWD\"\n";
    script += &format!("exec env -i \"$@\" \"$(command -v chroot)\" . {entrypoint}");

    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &script, "container"]);
    // Talos puts the service's own variables first, so a config's outrank them.
    command.args(
        container
            .get("environment")
            .iter()
            .flat_map(|own| own.items())
            .map(|own| own.text().unwrap()),
    );
    command.args(environment);
    let of_metadata = sandbox::environment()
        .into_iter()
        .filter(|(name, _)| name.contains("METADATA") || name.starts_with("AZURE_"));
    command.args(of_metadata.map(|(name, value)| format!("{name}={value}")));
    host.inside(|| {
        unshare(CloneFlags::CLONE_NEWPID).unwrap();
        host.start("agent", &mut command)
    })
}
