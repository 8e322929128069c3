#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

#[macro_use]
mod isa;

mod band;
mod centered;
mod context;
mod distance;
mod distance_transform;
mod dot_products;
mod error;
mod flow;
mod image;
mod interleaved;
mod knn;
mod lanes;
mod matching;
mod message;
mod methods;
mod params;
mod plane;
mod runtime;
mod sad;
mod sift;
mod smoothness;

pub use dot_products::compute_dot_products;
pub use error::{Error, Result};
pub use flow::{Flow, FlowParams, compute_flows};
pub use image::DescriptorStack;
pub use isa::InstructionSet;
pub use knn::{KnnSearch, Neighbors};
pub use matching::{
    Alignment, CenteredBand, align_cost_volume, align_images, align_in_band, compute_energies, compute_local_distances,
};
/// The array types of this crate's interface.
pub use ndarray;
pub use params::{Method, WarpParams};
pub use runtime::{MEMORY_LIMIT, Runtime};
pub use sift::{Projection, SIFT_BINS, Sift};
