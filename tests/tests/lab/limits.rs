//! Input past each limit.
