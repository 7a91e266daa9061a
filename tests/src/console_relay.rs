//! Lets the machine's own browser reach a console in the lab, through a Unix socket, with no link between the networks.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, thread};

const SOCKET: &str = "console.sock";
const PORT: &str = "console.port";

/// Listens on a free port of the machine's loopback.
pub fn open_outside(dir: &Path) {
    let (listener, socket) = (TcpListener::bind("127.0.0.1:0").unwrap(), dir.join(SOCKET));
    fs::write(dir.join(PORT), listener.local_addr().unwrap().to_string()).unwrap();
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|tcp| _ = UnixStream::connect(&socket).map(|unix| join(tcp, unix)))
    });
}

/// Returns the address at which the console must listen in the lab: the same, so that its link works outside.
pub fn open_inside(dir: &Path) -> String {
    let _ = fs::remove_file(dir.join(SOCKET));
    let (listener, address) = (
        UnixListener::bind(dir.join(SOCKET)).unwrap(),
        fs::read_to_string(dir.join(PORT)).unwrap(),
    );
    let console = address.clone();
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|unix| _ = TcpStream::connect(&console).map(|tcp| join(tcp, unix)))
    });
    address
}

fn join(tcp: TcpStream, unix: UnixStream) {
    let both = std::sync::Arc::new((tcp, unix));
    for is_inward in [true, false] {
        let both = both.clone();
        thread::spawn(move || {
            let (mut tcp, mut unix) = (&both.0, &both.1);
            let (from, to): (&mut dyn Read, &mut dyn Write) = if is_inward {
                (&mut tcp, &mut unix)
            } else {
                (&mut unix, &mut tcp)
            };
            let _ = (
                io::copy(from, to),
                both.0.shutdown(Shutdown::Both),
                both.1.shutdown(Shutdown::Both),
            );
        });
    }
}
