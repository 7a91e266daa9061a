//! A backup's file: gzip, encrypted in pieces so that neither end holds it whole.
//!
//! It starts with a line that names the format, and 32 random bytes. From those and the backup's folder, HKDF-SHA256
//! derives a key of its own from the secrets key. Each piece is AES-256-GCM of 64 KiB, and the last one of less. Its
//! nonce is its number and whether it is the last, so a piece cannot be moved, dropped or added.

use std::io::{self, Cursor, ErrorKind, Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use postern_os::random::random;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use ring::hkdf;
use secrecy::{ExposeSecret, SecretBox};

const FORMAT: &[u8; 17] = b"postern backup 1\n";
const PIECE: usize = 64 << 10;

pub struct Key(SecretBox<[u8; 32]>);

pub struct Sealing<W> {
    pieces: Pieces,
    unsealed: Vec<u8>,
    file: W,
}

struct Opening<R> {
    pieces: Pieces,
    opened: Cursor<Vec<u8>>,
    /// Until the last piece.
    file: Option<R>,
}

struct Pieces {
    key: LessSafeKey,
    count: u64,
}

impl Key {
    pub fn new(secrets_key: [u8; 32]) -> Self {
        Self(Box::new(secrets_key).into())
    }

    /// It is a backup only once it has been through [`finish`].
    pub fn seal<W: Write>(&self, folder: &str, mut file: W) -> io::Result<GzEncoder<Sealing<W>>> {
        let salt = random();
        file.write_all(&[&FORMAT[..], &salt].concat())?;
        Ok(GzEncoder::new(
            Sealing {
                pieces: self.pieces(&salt, folder),
                unsealed: Vec::new(),
                file,
            },
            Compression::fast(),
        ))
    }

    /// What is read is authentic. It is whole only once the end has been read with no error.
    pub fn open<R: Read>(&self, folder: &str, mut file: R) -> io::Result<impl Read + use<R>> {
        let (mut format, mut salt) = ([0; FORMAT.len()], [0; 32]);
        if file
            .read_exact(&mut format)
            .and_then(|()| file.read_exact(&mut salt))
            .is_err()
            || format != *FORMAT
        {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "it is no backup, or a newer Postern wrote it",
            ));
        }
        Ok(MultiGzDecoder::new(Opening {
            pieces: self.pieces(&salt, folder),
            opened: Cursor::default(),
            file: Some(file),
        }))
    }

    fn pieces(&self, salt: &[u8], folder: &str) -> Pieces {
        let (secret, purpose) = (
            hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(self.0.expose_secret()),
            [FORMAT, folder.as_bytes()],
        );
        let key = secret
            .expand(&purpose, &AES_256_GCM)
            .expect("HKDF can give 32 bytes");
        Pieces {
            key: LessSafeKey::new(UnboundKey::from(key)),
            count: 0,
        }
    }
}

pub fn finish<W: Write>(gzip: GzEncoder<Sealing<W>>) -> io::Result<W> {
    let mut sealing = gzip.finish()?;
    sealing.write_piece().map(|()| sealing.file)
}

impl Pieces {
    fn next_nonce(&mut self, len: usize) -> Nonce {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.count.to_be_bytes());
        nonce[11] = u8::from(len < PIECE);
        self.count += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

impl<W: Write> Sealing<W> {
    fn write_piece(&mut self) -> io::Result<()> {
        let (nonce, mut piece) = (
            self.pieces.next_nonce(self.unsealed.len()),
            std::mem::take(&mut self.unsealed),
        );
        self.pieces
            .key
            .seal_in_place_append_tag(nonce, Aad::empty(), &mut piece)
            .map_err(|_| io::Error::other("cannot encrypt"))?;
        self.file.write_all(&piece)
    }
}

impl<W: Write> Write for Sealing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(PIECE - self.unsealed.len());
        self.unsealed.extend(&bytes[..taken]);
        if self.unsealed.len() == PIECE {
            self.write_piece()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl<R: Read> Read for Opening<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.opened.position() == self.opened.get_ref().len() as u64;
        if let Some(file) = self.file.as_mut().filter(|_| is_used_up) {
            let mut piece = Vec::new();
            let len = file
                .take((PIECE + MAX_TAG_LEN) as u64)
                .read_to_end(&mut piece)?
                .saturating_sub(MAX_TAG_LEN);
            let nonce = self.pieces.next_nonce(len);
            if self
                .pieces
                .key
                .open_in_place(nonce, Aad::empty(), &mut piece)
                .is_err()
            {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "it is damaged, or was made with another secrets key",
                ));
            }
            piece.truncate(len);
            self.file.take_if(|_| len < PIECE);
            self.opened = Cursor::new(piece);
        }
        self.opened.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(key: u8, folder: &str, file: &[u8]) -> Option<Vec<u8>> {
        let mut contents = Vec::new();
        Key::new([key; 32])
            .open(folder, file)
            .and_then(|mut it| it.read_to_end(&mut contents))
            .ok()
            .map(|_| contents)
    }

    #[test]
    fn it_opens_only_whole_in_its_folder_and_with_its_key() {
        let mut random = fastrand::Rng::with_seed(1);
        // Around the size at which the gzip of random bytes just fills a piece.
        for len in [0, 1, 3 * PIECE].into_iter().chain(PIECE - 60..PIECE) {
            let contents: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(len).collect();
            let mut sealing = Key::new([1; 32]).seal("hub", Vec::new()).unwrap();
            sealing.write_all(&contents).unwrap();
            let file = finish(sealing).unwrap();
            assert_eq!(opened(1, "hub", &file), Some(contents));
            assert_eq!(
                (opened(2, "hub", &file), opened(1, "clusters/hub", &file)),
                (None, None)
            );

            let mut flipped = file.clone();
            flipped[random.usize(..file.len())] ^= 1;
            let whole_pieces = 49 + (file.len() - 50) / (PIECE + 16) * (PIECE + 16);
            for damaged in [
                &flipped,
                &file[..file.len() - 1],
                &file[..whole_pieces],
                &[&file[..], &[0]].concat(),
            ] {
                assert_eq!(opened(1, "hub", damaged), None, "{len}");
            }
        }
    }
}
