//! Short TCP connections at a steady rate: a byte each way, and the server closes.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::Host;
use crate::internet::FILES;

pub const PORT: u16 = 7100;
/// For benchmarks. A lost SYN is sent again after a second, so a connection that has lost one counts as failed.
const BENCH_TIMEOUT: Duration = Duration::from_millis(950);

#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub completed: usize,
    pub failed: usize,
}

pub fn serve(internet: &Host) {
    serve_with_timeout(internet, BENCH_TIMEOUT);
}

pub fn serve_with_timeout(internet: &Host, timeout: Duration) {
    let listener = internet.inside(|| TcpListener::bind((FILES, PORT)).unwrap());
    // The default backlog of 128 would lose SYNs in a burst.
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN).unwrap();
    for listener in (0..16).map(|_| listener.try_clone().unwrap()) {
        let answer = move |mut stream: TcpStream| {
            stream.set_read_timeout(Some(timeout))?;
            stream.read_exact(&mut [0])?;
            stream.write_all(b"!")
        };
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| drop(answer(stream)))
        });
    }
}

/// Makes `count` connections, `a_second` of them each second if it can keep up.
pub fn make(node: &Host, count: usize, a_second: usize) -> Calls {
    make_with_timeout(node, count, a_second, BENCH_TIMEOUT)
}

pub fn make_with_timeout(node: &Host, count: usize, a_second: usize, timeout: Duration) -> Calls {
    let (callers, began) = (a_second.div_ceil(100), Instant::now());
    let call_in_turn = |first: usize| {
        let mut calls = Calls::default();
        for number in (first..count).step_by(callers) {
            thread::sleep(
                (Duration::from_secs(number as u64) / a_second as u32)
                    .saturating_sub(began.elapsed()),
            );
            match call(timeout) {
                Ok(()) => calls.completed += 1,
                Err(_) => calls.failed += 1,
            }
        }
        calls
    };
    thread::scope(|scope| {
        let callers: Vec<_> = (0..callers)
            .map(|first| scope.spawn(move || node.inside(|| call_in_turn(first))))
            .collect();
        callers
            .into_iter()
            .map(|caller| caller.join().unwrap())
            .fold(Calls::default(), |all, calls| Calls {
                completed: all.completed + calls.completed,
                failed: all.failed + calls.failed,
            })
    })
}

fn call(timeout: Duration) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&(FILES, PORT).into(), timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all(b"?")?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    if answer == b"!" {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
