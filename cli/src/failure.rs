//! How a command ends when it does not succeed.

use std::process::ExitCode;

use postern_os::text::printable;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// The arguments or a file are invalid. The exit status is 2.
    Invalid(String),
    /// The command could not do its work. The exit status is 1.
    Failed(String),
    /// A check had a negative result, which the command has already printed. The exit status is 1.
    No,
    /// The exit status of a child program, which has printed its own error.
    Status(u8),
    /// The program that reads standard output, such as `head`, has closed the pipe.
    ReaderLeft,
}

impl Failure {
    pub fn report(self) -> ExitCode {
        if let Self::Invalid(message) | Self::Failed(message) = &self {
            eprintln!("error: {}", printable(message));
        }
        match self {
            Self::ReaderLeft => ExitCode::SUCCESS,
            Self::Failed(_) | Self::No => ExitCode::FAILURE,
            Self::Invalid(_) => 2.into(),
            Self::Status(code) => code.into(),
        }
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        match status.code() {
            tonic::Code::InvalidArgument => Self::Invalid(postern_proto::describe(&status)),
            _ => Self::Failed(postern_proto::describe(&status)),
        }
    }
}

impl From<postern_images::Error> for Failure {
    fn from(error: postern_images::Error) -> Self {
        match error {
            postern_images::Error::Invalid(why) => Self::Invalid(why),
            postern_images::Error::Failed(why) => Self::Failed(why),
        }
    }
}

#[cfg(feature = "clouds")]
impl From<postern_cloud::Error> for Failure {
    fn from(error: postern_cloud::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(cause: anyhow::Error) -> Self {
        Self::Failed(format!("{cause:#}"))
    }
}

impl From<std::io::Error> for Failure {
    fn from(cause: std::io::Error) -> Self {
        if cause.kind() == std::io::ErrorKind::BrokenPipe {
            Self::ReaderLeft
        } else {
            Self::Failed(cause.to_string())
        }
    }
}
