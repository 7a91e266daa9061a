//! Keeps where each node was last heard, so that after a restart the gateway can reconnect to the nodes.
//!
//! The file has a line for each node: its tunnel address, its endpoint, and the gateway's address that it sent to, if
//! that is known.

use postern_os::StateDir;
use postern_tunnel::LastEndpoints;

pub const FILE: &str = "whereabouts";

/// The endpoints are only hints, so a line that cannot be read is left out.
pub fn load(dir: &StateDir) -> Vec<LastEndpoints> {
    let text = dir.read(FILE).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .filter_map(parse)
        .collect()
}

pub fn encode(all: &[LastEndpoints]) -> Vec<u8> {
    let line = |LastEndpoints {
                    node,
                    remote,
                    local,
                }: &LastEndpoints| match local {
        Some(local) => format!("{node} {remote} {local}\n"),
        None => format!("{node} {remote}\n"),
    };
    all.iter().map(line).collect::<String>().into()
}

fn parse(line: &str) -> Option<LastEndpoints> {
    let mut words = line.split(' ');
    let node = words.next()?.parse().ok()?;
    let remote = words.next()?.parse().ok()?;
    Some(LastEndpoints {
        node,
        remote,
        local: words.next().map(str::parse).transpose().ok()?,
    })
}

#[cfg(test)]
#[test]
fn last_endpoints_are_read_back_and_a_missing_file_or_a_damaged_line_is_no_error() {
    let root = tempfile::tempdir().unwrap();
    let dir = StateDir::open(root.path()).unwrap();
    assert_eq!(load(&dir), []);
    let text = "198.18.0.2 10.20.0.5:4000 10.10.0.11\n198.18.0.3 [2001:db8::1]:4001\n";
    dir.write(
        FILE,
        &[text.as_bytes(), b"\xff\n198.18.0.4 10.20.0.6:4002 10.1"].concat(),
    )
    .unwrap();
    assert_eq!(encode(&load(&dir)), text.as_bytes());
}
