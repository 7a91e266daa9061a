//! Paced TCP and UDP through the tunnel, in which every byte that arrives is compared with what was sent.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use crate::Host;
use crate::internet::{ECHO_PORT, FILES, GATEWAY_OUTSIDE};

pub const TCP_PORT: u16 = 7000;
/// A prime, so that bytes in the wrong place are wrong bytes.
const PERIOD: usize = 1_000_003;
/// Long enough for the kernel to hand it to the tunnel in one piece of many segments.
const LONGEST_WRITE: usize = 48 << 10;
const LONGEST_DATAGRAM: usize = 1392;
const PAUSE: Duration = Duration::from_millis(50);
const IO_TIMEOUT: Duration = Duration::from_secs(30);

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(9).fill(&mut period);
    period.repeat(2)
});

/// Bytes are counted once they have arrived and been compared.
#[derive(Default)]
pub struct Tally {
    pub up: AtomicU64,
    pub down: AtomicU64,
    pub echoed: AtomicU64,
    pub wrong: AtomicU64,
    pub connections: AtomicU64,
    /// The number of broken connections, by the index of their gateway.
    pub broken: [AtomicU64; 2],
}

/// One node's traffic, until this is dropped.
pub struct Traffic {
    is_over: Arc<AtomicBool>,
}

/// Each connection opens with the index of its tally among `tallies`, and the place and length of its bytes.
pub fn serve(internet: &Host, tallies: &'static [Tally]) {
    let listener = internet.inside(|| TcpListener::bind((FILES, TCP_PORT)).unwrap());
    let answer = |mut stream: TcpStream| {
        set_timeouts(&stream)?;
        let mut opening = [0; 12];
        stream.read_exact(&mut opening)?;
        let [tally, place, len] =
            [0, 1, 2].map(|at| u32::from_le_bytes(opening.as_chunks().0[at]) as usize);
        let Some(tally) = tallies.get(tally) else {
            return Ok(_ = tallies[0].wrong.fetch_add(1, Relaxed));
        };
        stream.write_all(&[u8::from(stream.peer_addr()?.ip() != GATEWAY_OUTSIDE)])?;
        exchange(&stream, [place + 1, place], len, &tally.up, &tally.wrong)
    };
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|stream| drop(thread::spawn(move || answer(stream))))
    });
}

impl Traffic {
    /// Long connections, short ones and datagrams, side by side.
    pub fn start(node: &Host, (index, tally): (usize, &'static Tally)) -> Self {
        let is_over = Arc::<AtomicBool>::default();
        let repeat = |mut work: Box<dyn FnMut() + Send>, pause: Duration| {
            let (node, is_over) = (node.clone(), is_over.clone());
            thread::spawn(move || {
                node.inside(|| {
                    while !is_over.load(Relaxed) {
                        work();
                        thread::sleep(pause);
                    }
                })
            });
        };
        for longest in [8 << 20, 20_000] {
            repeat(
                Box::new(move || _ = call(index, tally, fastrand::usize(1..longest))),
                5 * PAUSE,
            );
        }
        let socket = node.inside(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.set_nonblocking(true).unwrap();
        repeat(Box::new(move || echo(&socket, tally)), PAUSE);
        Self { is_over }
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

fn call(index: usize, tally: &Tally, len: usize) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&(FILES, TCP_PORT).into(), Duration::from_secs(4))?;
    set_timeouts(&stream)?;
    let (place, mut gateway) = (fastrand::usize(..PERIOD), [0]);
    stream.write_all(
        &[index, place, len]
            .map(|number| (number as u32).to_le_bytes())
            .concat(),
    )?;
    stream.read_exact(&mut gateway)?;
    let count = match (
        exchange(&stream, [place, place + 1], len, &tally.down, &tally.wrong),
        gateway[0],
    ) {
        (_, 2..) => &tally.wrong,
        (Ok(()), _) => &tally.connections,
        (Err(_), gateway) => &tally.broken[usize::from(gateway)],
    };
    count.fetch_add(1, Relaxed);
    Ok(())
}

/// Sends `len` bytes of the pattern from one place, while as many must arrive from another.
fn exchange(
    mut stream: &TcpStream,
    [ours, theirs]: [usize; 2],
    len: usize,
    arrived: &AtomicU64,
    wrong: &AtomicU64,
) -> io::Result<()> {
    thread::scope(|scope| {
        let sender = scope.spawn(move || {
            let mut sent = 0;
            while sent < len {
                let piece = fastrand::usize(1..LONGEST_WRITE).min(len - sent);
                stream.write_all(pattern(ours + sent, piece))?;
                sent += piece;
                thread::sleep(PAUSE);
            }
            stream.shutdown(Shutdown::Write)
        });
        let (mut buffer, mut received) = (vec![0; 1 << 16], 0);
        while let count @ 1.. = stream.read(&mut buffer)? {
            wrong.fetch_add(wrong_bytes(&buffer[..count], theirs + received), Relaxed);
            arrived.fetch_add(count as u64, Relaxed);
            received += count;
        }
        wrong.fetch_add(received.saturating_sub(len) as u64, Relaxed);
        sender.join().unwrap()?;
        if received < len {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        }
    })
}

/// Checks the echoes that have come, and sends a run of one length, which the tunnel may merge.
fn echo(socket: &UdpSocket, tally: &Tally) {
    let mut buffer = [0; 2 * LONGEST_DATAGRAM];
    while let Ok(len) = socket.recv(&mut buffer) {
        tally
            .wrong
            .fetch_add(wrong_in_datagram(&buffer[..len]), Relaxed);
        tally.echoed.fetch_add(len as u64, Relaxed);
    }
    let len = fastrand::usize(..=LONGEST_DATAGRAM - 8);
    (0..fastrand::u8(1..8)).for_each(|_| {
        _ = socket.send_to(
            &datagram(fastrand::usize(..PERIOD), len),
            (FILES, ECHO_PORT),
        )
    });
}

fn datagram(place: usize, len: usize) -> Vec<u8> {
    [
        &(place as u32).to_le_bytes(),
        &(len as u32).to_le_bytes(),
        pattern(place, len),
    ]
    .concat()
}

fn wrong_in_datagram(datagram: &[u8]) -> u64 {
    let Some((head, rest)) = datagram.split_first_chunk::<8>() else {
        return 8;
    };
    let [place, len] = [0, 1].map(|at| u32::from_le_bytes(head.as_chunks().0[at]) as usize);
    len.abs_diff(rest.len()) as u64 + wrong_bytes(rest, place)
}

fn wrong_bytes(bytes: &[u8], place: usize) -> u64 {
    match pattern(place, bytes.len()) {
        right if right == bytes => 0,
        right => right
            .iter()
            .zip(bytes)
            .filter(|(right, byte)| right != byte)
            .count() as u64,
    }
}

fn pattern(place: usize, len: usize) -> &'static [u8] {
    &PATTERN[place % PERIOD..][..len]
}

fn set_timeouts(stream: &TcpStream) -> io::Result<()> {
    stream
        .set_read_timeout(Some(IO_TIMEOUT))
        .and_then(|()| stream.set_write_timeout(Some(IO_TIMEOUT)))
}

#[cfg(test)]
#[test]
fn a_changed_a_missing_and_a_misplaced_byte_are_all_found() {
    let mut sent = datagram(PERIOD - 5, 100);
    assert_eq!(
        [wrong_in_datagram(&sent), wrong_in_datagram(&sent[..107])],
        [0, 1]
    );
    assert!(wrong_bytes(&sent[8..], PERIOD - 4) > 90);
    sent[50] ^= 1;
    assert_eq!(wrong_in_datagram(&sent), 1);
}
