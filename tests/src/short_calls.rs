//! Short TCP connections at a steady rate: a byte each way, and the server closes.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::Host;
use crate::internet::FILES;

pub const PORT: u16 = 7100;

#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub completed: usize,
    pub failed: usize,
}

pub fn serve(internet: &Host, port: u16, timeout: Duration) {
    let listener = internet.inside(|| TcpListener::bind((FILES, port)).unwrap());
    // The default backlog of 128 would lose SYNs in a burst.
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN).unwrap();
    for listener in (0..4).map(|_| listener.try_clone().unwrap()) {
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

/// What one node is to call, and how often.
pub struct Load {
    /// The servers, which are called in turn.
    pub ports: Vec<u16>,
    pub count: usize,
    pub a_second: usize,
    /// For each step of a connection.
    pub timeout: Duration,
    /// No connection is begun after this, however few have been made.
    pub longest: Duration,
}

pub fn make(node: &Host, load: &Load) -> Calls {
    let Load {
        ports,
        count,
        a_second,
        timeout,
        longest,
    } = load;
    let (count, a_second) = (*count, *a_second);
    let (callers, began) = (a_second.div_ceil(100), Instant::now());
    let call_in_turn = |first: usize| {
        let mut calls = Calls::default();
        for number in (first..count)
            .step_by(callers)
            .take_while(|_| began.elapsed() < *longest)
        {
            thread::sleep(
                (Duration::from_secs(number as u64) / a_second as u32)
                    .saturating_sub(began.elapsed()),
            );
            match call(ports[number % ports.len()], *timeout) {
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

fn call(port: u16, timeout: Duration) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&(FILES, port).into(), timeout)?;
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
