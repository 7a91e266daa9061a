//! Runs this program again as the first process of new namespaces. When that process ends, however it ends, the
//! kernel ends everything in them, and they go.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::DIR;
use crate::host::sh;

const INSIDE: &str = "POSTERN_LAB_INSIDE";
/// A test's exit status. Unlike 0, it cannot come from a run that matched no test.
const PASSED: i32 = 42;

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some() && std::process::id() == 1
}

/// The shipped `postern`, from the same build as this program.
pub fn postern() -> PathBuf {
    built(&profile_dir().join("postern"))
}

/// The static agent.
pub fn agent() -> PathBuf {
    built(&profile_dir().with_file_name("agent").join("postern-agent"))
}

pub fn lab_program() -> PathBuf {
    built(&profile_dir().join("postern-lab"))
}

pub fn profile_dir() -> PathBuf {
    let program = env::current_exe().unwrap();
    program
        .ancestors()
        .skip(1)
        .find(|dir| !dir.ends_with("deps"))
        .unwrap()
        .into()
}

pub fn has_program(program: &str) -> bool {
    find_program(program).is_some()
}

pub fn find_program(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap())
        .map(|dir| dir.join(program))
        .find(|path| path.exists())
}

/// Says whether every program is there, and names those that are not.
fn has_programs(test: &str, programs: &[&str]) -> bool {
    let missing: Vec<&str> = programs
        .iter()
        .copied()
        .filter(|program| !has_program(program))
        .collect();
    if !missing.is_empty() {
        assert!(
            env::var("CI").as_deref() != Ok("true"),
            "{missing:?} must be installed in CI"
        );
        // Past the test runner's capture, so that a skip is seen.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("SKIPPED {test}: needs {missing:?}\n").as_bytes(),
        )
        .unwrap();
    }
    missing.is_empty()
}

/// Runs the calling test in a lab of its own. It is skipped if one of `programs` is missing, except in CI.
pub fn lab_test(programs: &[&str], body: impl FnOnce(&mut crate::Lab)) {
    // A closure's type is named after the function that it is in.
    let (_crate, name) = std::any::type_name_of_val(&body)
        .trim_end_matches("::{{closure}}")
        .split_once("::")
        .unwrap();
    if is_inside() {
        prepare_inside();
        body(&mut crate::Lab::new());
        std::process::exit(PASSED);
    }
    if has_programs(name, programs) {
        let mut command = command().unwrap_or_else(|why| panic!("{why}"));
        let mut child = command
            .args([name, "--exact", "--include-ignored", "--nocapture"])
            // OpenTofu and its provider take a fifth less processor time so. Benchmarks leave their Go peers alone.
            .envs([("GOGC", "400"), ("GOMEMLIMIT", "1GiB")])
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _lifeline = child.stdin.take();
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.code() == Some(PASSED),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

/// This program with these arguments, inside. It lives only while the child's `stdin` is held.
pub fn spawn(arguments: impl IntoIterator<Item = String>) -> Result<Child, String> {
    command()?
        .args(arguments)
        .spawn()
        .map_err(|cause| cause.to_string())
}

/// Prepares the sandbox's mounts and scripts. Call it before anything else in the sandbox.
pub fn prepare_inside() {
    assert!(
        is_inside(),
        "this changes mounts and routes, so it runs only in the lab's own namespaces"
    );
    // The pipe closes when the process outside ends, even by SIGKILL.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    sh(&format!(
        "mount -t tmpfs lab /run && mkdir -p {DIR} && ip link set lo up"
    ));
    // /etc/resolv.conf may be a link into the /run that was just covered.
    sh(
        r#"file=$(readlink -m /etc/resolv.conf); [ -e "$file" ] || { mkdir -p "${file%/*}" && touch "$file"; }"#,
    );
    let enter = format!(
        "#!/bin/sh\nhost=$1; shift\nexec nsenter --net=/run/netns/$host unshare --mount \
         sh -c 'mount --bind \"$0\" /etc/resolv.conf && exec \"$@\"' {DIR}/$host/resolv.conf \"$@\"\n"
    );
    write_script(&Path::new(DIR).join("enter"), &enter);
}

/// Gives names an address, for every process of this lab.
pub fn add_hosts(address: &str, names: &[&str]) {
    let file = format!("{DIR}/hosts");
    sh(&format!(
        "[ -e {file} ] || {{ cp /etc/hosts {file} && mount --bind {file} /etc/hosts; }}; echo '{address} {}' >> {file}",
        names.join(" ")
    ));
}

/// Raises this process's limit on open files as far as it may.
pub fn allow_many_sockets() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

pub fn write_script(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

/// The environment of the lab's processes: no proxy, no real key and no way to real metadata.
pub fn environment() -> Vec<(&'static str, String)> {
    let fixed = [
        ("HOME", DIR),
        ("TMPDIR", DIR),
        ("CURL_CA_BUNDLE", crate::internet::CA_FILE),
        ("SSL_CERT_FILE", crate::internet::CA_FILE),
        ("AWS_ACCESS_KEY_ID", crate::aws::HUB_KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", crate::aws::SECRET_KEY),
        ("AWS_ENDPOINT_URL", crate::aws::API_URL),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        (
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            crate::aws::METADATA_URL,
        ),
        ("GCE_METADATA_HOST", crate::clouds::gcp::METADATA),
        (
            "AZURE_POD_IDENTITY_AUTHORITY_HOST",
            crate::clouds::azure::METADATA_URL,
        ),
        ("POSTERN_CONFIG", crate::lab::ADMIN_CONFIG),
    ];
    let kept = ["PATH", "TERM"]
        .into_iter()
        .filter_map(|name| Some((name, env::var(name).ok()?)));
    fixed
        .into_iter()
        .map(|(name, value)| (name, value.into()))
        .chain(kept)
        .collect()
}

pub fn needs_user_namespace() -> bool {
    !nix::unistd::geteuid().is_root()
}

/// Asked from inside, where everyone is root.
pub fn is_in_user_namespace() -> bool {
    !fs::read_to_string("/proc/self/uid_map")
        .unwrap()
        .contains(&u32::MAX.to_string())
}

fn command() -> Result<Command, String> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(needs_user_namespace().then_some("--map-root-user"));
        command.args([
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]);
        command
    };
    let trial = unshare()
        .args([
            "sh",
            "-c",
            "mount -t tmpfs lab /run && ip tuntap add mode tun",
        ])
        .output();
    let trial = trial.map_err(|cause| format!("cannot run unshare: {cause}"))?;
    if !trial.status.success() {
        let advice = if needs_user_namespace() {
            "without root, so it needs sudo"
        } else {
            "even as root"
        };
        return Err(format!(
            "this machine does not allow the lab {advice}: {}",
            String::from_utf8_lossy(&trial.stderr).trim()
        ));
    }
    let mut command = unshare();
    command
        .arg(env::current_exe().unwrap())
        .env_clear()
        .envs(environment())
        .env(INSIDE, "1")
        .stdin(Stdio::piped());
    Ok(command)
}

fn built(path: &Path) -> PathBuf {
    assert!(
        path.exists(),
        "{} is not built; `./dev test` builds it",
        path.display()
    );
    path.into()
}
