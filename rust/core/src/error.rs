//! The error type.

use crate::{MEMORY_LIMIT, Method};

/// The reason that a call returned no result.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message defines its fields")]
pub enum Error {
    /// A string is not the name of a [`Method`].
    #[error("method must be one of {}, got {name:?}", Method::ALL.map(Method::name).join(", "))]
    UnknownMethod { name: String },
    /// The function does not implement this method.
    #[error("method must be tsdp, ctsdp, trws or ctrws for a band that is centered on a flow, got {}", .0.name())]
    UnsupportedMethod(Method),
    /// The processor lacks the requested instruction set.
    #[error("instruction set must be one of {}, got {name:?}", .available.join(", "))]
    UnsupportedInstructionSet { name: String, available: Vec<&'static str> },
    /// A scalar parameter is outside its domain.
    #[error("{name} must be {expected}, got {actual}")]
    InvalidParameter { name: &'static str, expected: String, actual: String },
    /// An array has an axis of length 0.
    #[error("{name} must not be empty, got shape {shape:?}")]
    EmptyArray { name: &'static str, shape: Vec<usize> },
    /// An array's shape does not agree with the other arguments.
    #[error("{name} must have shape {expected:?}, got {actual:?}")]
    ShapeMismatch { name: &'static str, expected: Vec<usize>, actual: Vec<usize> },
    /// The source and target descriptors differ in length.
    #[error("descriptors must have equal numbers of channels, got {source_channels} and {target_channels}")]
    ChannelMismatch { source_channels: usize, target_channels: usize },
    /// An array contains NaN or an infinity.
    #[error("{name} contains NaN or infinite values")]
    NonFiniteValue { name: &'static str },
    /// No mapping within the band satisfies the constraints. Sizes are `[width, height]`.
    #[error(
        "band {band:?} has no mapping from width and height {source_size:?} to {target_size:?}: \
         the constraints stretch an image to at most twice its size"
    )]
    InfeasibleBand { band: [usize; 2], source_size: [usize; 2], target_size: [usize; 2] },
    /// An element of [`KnnSearch::candidates`](crate::KnnSearch::candidates) is out of range.
    #[error("candidates must be less than {limit}, got {candidate}")]
    CandidateOutOfRange { candidate: usize, limit: usize },
    /// A probe has fewer than `k` distinct candidate references.
    #[error("candidates must contain at least k = {k} distinct references, got {actual}")]
    TooFewCandidates { k: usize, actual: usize },
    /// A size or parameter exceeds a fixed limit.
    #[error("{name} must be at most {limit}, got {actual}")]
    LimitExceeded { name: &'static str, limit: u64, actual: u64 },
    /// One job needs more working memory than [`MEMORY_LIMIT`].
    #[error(
        "a grid of {width}×{height} needs {} MB of memory, and the limit is {} MB: reduce the image size, \
         or for warping `band` or `warp_range`",
        .byte_count >> 20,
        MEMORY_LIMIT >> 20
    )]
    MemoryLimitExceeded { width: usize, height: usize, byte_count: usize },
    /// A cost does not fit in 32 bits.
    #[error("costs overflow 32 bits: reduce `penalty` or `threshold`")]
    CostOverflow,
    /// [`Runtime::is_interrupted`](crate::Runtime::is_interrupted) returned true.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// Returns whether the arguments are valid, but exceed a limit of this implementation.
    pub fn is_limit(&self) -> bool {
        matches!(self, Self::LimitExceeded { .. } | Self::MemoryLimitExceeded { .. } | Self::CostOverflow)
    }
}

/// The result type of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn check_parameter(
    name: &'static str,
    actual: impl std::fmt::Debug,
    is_valid: bool,
    expected: impl ToString,
) -> Result<()> {
    if is_valid {
        return Ok(());
    }
    Err(Error::InvalidParameter { name, expected: expected.to_string(), actual: format!("{actual:?}") })
}

pub(crate) fn check_limit(name: &'static str, actual: u64, limit: u64) -> Result<()> {
    if actual <= limit { Ok(()) } else { Err(Error::LimitExceeded { name, limit, actual }) }
}

pub(crate) fn check_shape(name: &'static str, actual: &[usize], expected: &[usize]) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    Err(Error::ShapeMismatch { name, expected: expected.to_vec(), actual: actual.to_vec() })
}

pub(crate) fn check_not_empty(name: &'static str, shape: &[usize]) -> Result<()> {
    if shape.contains(&0) { Err(Error::EmptyArray { name, shape: shape.to_vec() }) } else { Ok(()) }
}

pub(crate) fn check_memory(size: crate::image::Size, byte_count: usize) -> Result<usize> {
    if byte_count <= MEMORY_LIMIT {
        return Ok(byte_count);
    }
    Err(Error::MemoryLimitExceeded { width: size.width, height: size.height, byte_count })
}
