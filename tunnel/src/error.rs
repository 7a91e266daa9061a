//! What can go wrong between the tunnel and the kernel.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot {action}: this process lacks CAP_NET_ADMIN; run it as root or grant that capability"
    )]
    NeedsNetAdmin { action: String },
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    #[error("the tunnel's thread has stopped")]
    Stopped,
}

/// Names the action that a system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &str) -> Result<T, Error> {
        self.map_err(|cause| {
            let action = action.to_owned();
            let cause = cause.into();
            match cause.raw_os_error() {
                Some(nix::libc::EPERM) => Error::NeedsNetAdmin { action },
                _ => Error::System { action, cause },
            }
        })
    }
}
