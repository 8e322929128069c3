//! Dense SIFT, projected to a few dimensions, L1-normalized and quantized to bytes.
//!
//! With gradient magnitude m and direction θ, orientation plane t is `m · max(0, 1 - |θ·8/2π - t|)`. A cell's bin is
//! that plane under a triangular window of half-width `cell` around the cell's center, so each plane is pooled once and all
//! descriptors read it. A descriptor is 4×4 cells, each weighted by a Gaussian of two cells at its center:
//!
//! ```text
//! bin[(4·row + column)·8 + t](x, y) = w[row]·w[column] · pooled[t](x + (column - 1.5)·cell, y + (row - 1.5)·cell)
//! ```
//!
//! Outside the image there is no gradient. Vectors run along x, so a projection is one multiply-add for each weight.

use std::ops::Range;

use fearless_simd::prelude::*;
use ndarray::{Array4, ArrayView1, ArrayView2, ArrayView3};

use crate::{
    Error, Result, Runtime,
    error::{check_memory, check_not_empty, check_parameter, check_shape},
    image::Size,
    isa::Isa,
    runtime::Workload,
};

const ORIENTATIONS: usize = 8;
const CELLS: usize = 4;
/// The length of a SIFT descriptor before projection.
pub const SIFT_BINS: usize = CELLS * CELLS * ORIENTATIONS;
/// Output dimensions that are accumulated together.
const BLOCK_SIZE: usize = 8;
/// At least the lane count of any vector.
const PADDING: usize = 16;
const EPSILON: f32 = 1e-12;
const MAX_CELL: usize = 32;
/// Images are processed in strips, which bounds the buffers. A strip has at least this many rows and pixels.
const MIN_STRIP_HEIGHT: usize = 64;
const MIN_STRIP_PIXELS: usize = 1 << 14;

/// Dense SIFT. The descriptor at grid position (x, y) is centered on pixel (x·`step`, y·`step`).
///
/// ```
/// use facewarp_core::{Projection, Runtime, SIFT_BINS, Sift, ndarray::{Array1, Array2, Array3}};
///
/// let images = Array3::from_shape_fn((1, 20, 30), |(_, y, x)| (x * y) as f32);
/// let sift = Sift { cell: 2, step: 2, root: true };
/// assert_eq!(sift.compute_bins(images.view(), &Runtime::default())?.dim(), (1, 10, 15, SIFT_BINS));
///
/// // In practice, the mean and the matrix come from a PCA of such bins.
/// let matrix = Array2::from_shape_fn((SIFT_BINS, 32), |(bin, channel)| f32::from(bin % 32 == channel));
/// let projection = Projection::new(Array1::zeros(SIFT_BINS).view(), matrix.view())?;
/// let descriptors = sift.compute_descriptors(images.view(), &projection, &Runtime::default())?;
/// assert_eq!(descriptors.dim(), (1, 10, 15, 32));
/// # Ok::<(), facewarp_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Sift {
    /// The side of a cell, from 1 to 32 pixels.
    pub cell: usize,
    /// The distance between descriptors, from 1 to 32 pixels.
    pub step: usize,
    /// RootSIFT: the square roots of the L1-normalized bins, instead of Lowe's L2 normalization with clipping at 0.2.
    pub root: bool,
}

/// An affine projection of SIFT bins, `(bins - mean) · matrix`. See [`Sift`] for an example.
pub struct Projection {
    dimensions: usize,
    /// For each block of output dimensions: its columns of the matrix, and the projected mean.
    blocks: Vec<([[f32; BLOCK_SIZE]; SIFT_BINS], [f32; BLOCK_SIZE])>,
}

impl Projection {
    /// Creates a projection from a `mean` of length 128 and a `matrix` of shape (128, dimensions).
    ///
    /// # Errors
    /// [`Error::ShapeMismatch`], [`Error::EmptyArray`] or [`Error::NonFiniteValue`].
    pub fn new(mean: ArrayView1<f32>, matrix: ArrayView2<f32>) -> Result<Self> {
        let dimensions = matrix.ncols();
        check_shape("the projection's mean", mean.shape(), &[SIFT_BINS])?;
        check_shape("the projection's matrix", matrix.shape(), &[SIFT_BINS, dimensions])?;
        check_not_empty("the projection's matrix", matrix.shape())?;
        if !mean.iter().chain(matrix).all(|value| value.is_finite()) {
            return Err(Error::NonFiniteValue { name: "the projection" });
        }
        let build_block = |first: usize| {
            let weights: [[f32; BLOCK_SIZE]; SIFT_BINS] =
                std::array::from_fn(|bin| std::array::from_fn(|k| *matrix.get((bin, first + k)).unwrap_or(&0.0)));
            (weights, std::array::from_fn(|k| weights.iter().zip(mean).map(|(row, mean)| row[k] * mean).sum()))
        };
        Ok(Self { dimensions, blocks: (0..dimensions).step_by(BLOCK_SIZE).map(build_block).collect() })
    }
}

impl Sift {
    /// Returns the normalized bins, from which a projection can be learned. `images` are grayscale, of shape
    /// (images, height, width), and the result has shape (images, ⌈height / step⌉, ⌈width / step⌉, 128).
    ///
    /// # Errors
    /// [`Error::InvalidParameter`] for `cell` or `step`, [`Error::EmptyArray`], [`Error::MemoryLimitExceeded`] or
    /// [`Error::Interrupted`].
    pub fn compute_bins(&self, images: ArrayView3<f32>, runtime: &Runtime) -> Result<Array4<f32>> {
        fn store_bins<S: Isa>(isa: S, planes: &OrientationPlanes, output: &mut [f32]) {
            vectorized!(isa, {
                let sink = inlined!(|bins: &[S::f32s; SIFT_BINS], pixels: Range<usize>| {
                    for (lane, pixel) in pixels.enumerate() {
                        output[pixel * SIFT_BINS..].iter_mut().zip(bins).for_each(|(output, bin)| *output = bin[lane]);
                    }
                });
                planes.for_each_vector(isa, sink);
            })
        }
        let instruction_set = runtime.instruction_set;
        self.process_images(
            images,
            SIFT_BINS,
            runtime,
            |planes, output| with_isa!(instruction_set, isa => store_bins(isa, planes, output)),
        )
    }

    /// Returns descriptors as bytes, `128 + 255·x` for the projected and L1-normalized bins x.
    ///
    /// # Errors
    /// Those of [`compute_bins`](Self::compute_bins), whose shapes also apply.
    pub fn compute_descriptors(
        &self,
        images: ArrayView3<f32>,
        projection: &Projection,
        runtime: &Runtime,
    ) -> Result<Array4<u8>> {
        let instruction_set = runtime.instruction_set;
        self.process_images(
            images,
            projection.dimensions,
            runtime,
            |planes, output| with_isa!(instruction_set, isa => project_bins(isa, planes, projection, output)),
        )
    }

    fn process_images<T: Clone + Default + Send>(
        &self,
        images: ArrayView3<f32>,
        channels: usize,
        runtime: &Runtime,
        fill: impl Fn(&OrientationPlanes, &mut [T]) + Sync,
    ) -> Result<Array4<T>> {
        let (image_count, height, width) = images.dim();
        let Self { cell, step, .. } = *self;
        let instruction_set = runtime.instruction_set;
        for (name, value) in [("cell", cell), ("step", step)] {
            check_parameter(name, value, (1..=MAX_CELL).contains(&value), format_args!("from 1 to {MAX_CELL}"))?;
        }
        check_not_empty("each image", &[height, width])?;
        let strip_height =
            MIN_STRIP_HEIGHT.max(MIN_STRIP_PIXELS / width).max(16 * cell).min(height).next_multiple_of(step);
        let state_bytes = 4 * (2 * ORIENTATIONS + 2) * (strip_height + 6 * cell) * (width + 6 * cell + PADDING);
        check_memory(Size { width, height }, state_bytes)?;
        let shape = (image_count, height.div_ceil(step), width.div_ceil(step), channels);
        let mut output = vec![T::default(); shape.0 * shape.1 * shape.2 * channels];
        let jobs = images.outer_iter().zip(output.chunks_exact_mut(shape.1 * shape.2 * channels));
        let jobs = jobs.flat_map(|(image, output)| {
            let strips = output.chunks_mut(strip_height / step * shape.2 * channels).enumerate();
            strips.map(move |(index, output)| (image, index * strip_height, output))
        });
        let job_count = image_count * height.div_ceil(strip_height);
        let create_state = || OrientationPlanes::new(*self, strip_height, width);
        let workload = Workload { jobs, job_count, create_state, state_bytes };
        runtime.run_jobs(workload, |planes, (image, first_row, output), _| {
            let rows = first_row..height.min(first_row + strip_height);
            with_isa!(instruction_set, isa => planes.load_strip(isa, image, rows));
            fill(planes, output);
            Ok(())
        })?;
        Ok(Array4::from_shape_vec(shape, output).expect("the buffer has this shape"))
    }
}

#[inline(never)]
fn project_bins<S: Isa>(isa: S, planes: &OrientationPlanes, projection: &Projection, output: &mut [u8]) {
    vectorized!(isa, {
        let (zero, dimensions) = (S::f32s::splat(isa, 0.0), projection.dimensions);
        let mut projected = vec![[zero; BLOCK_SIZE]; projection.blocks.len()];
        let sink = inlined!(|bins: &[S::f32s; SIFT_BINS], pixels: Range<usize>| {
            let mut l1_norm = zero + EPSILON;
            for ((weights, offsets), projected) in projection.blocks.iter().zip(&mut projected) {
                let mut sums = [zero; BLOCK_SIZE];
                for (bin, weights) in bins.iter().zip(weights) {
                    for k in 0..BLOCK_SIZE {
                        sums[k] = bin.mul_add(weights[k], sums[k]);
                    }
                }
                for k in 0..BLOCK_SIZE {
                    projected[k] = sums[k] - offsets[k];
                    l1_norm += projected[k].abs();
                }
            }
            let scale = S::f32s::splat(isa, 255.0) / l1_norm;
            for (quad, values) in
                projected.as_flattened().as_chunks::<4>().0.iter().take(dimensions.div_ceil(4)).enumerate()
            {
                let mut packed = S::i32s::splat(isa, 0);
                for value in values.iter().rev() {
                    packed = packed << 8 | value.mul_add(scale, 128.5).max(0.0).min(255.0).to_int::<S::i32s>();
                }
                let descriptors =
                    output[pixels.start * dimensions..pixels.end * dimensions].chunks_exact_mut(dimensions);
                let lanes = descriptors.zip(packed.as_slice());
                if 4 * quad + 4 <= dimensions {
                    lanes.for_each(|(descriptor, bytes)| {
                        descriptor[4 * quad..4 * quad + 4].copy_from_slice(&bytes.to_le_bytes())
                    });
                } else {
                    for (descriptor, bytes) in lanes {
                        descriptor[4 * quad..]
                            .iter_mut()
                            .zip(bytes.to_le_bytes())
                            .for_each(|(output, byte)| *output = byte);
                    }
                }
            }
        });
        planes.for_each_vector(isa, sink);
    })
}

/// One strip's pooled orientation planes. Plane position (x, y) is the first cell of the descriptor at pixel (x, y).
struct OrientationPlanes {
    sift: Sift,
    /// The height of the current strip.
    height: usize,
    width: usize,
    /// The length of a row in every buffer.
    stride: usize,
    plane_length: usize,
    /// The image rows of `oriented` and one more on each side, with the edge pixels replicated.
    image: Vec<f32>,
    /// The planes before pooling, with a margin that is zero outside the image.
    oriented: Vec<f32>,
    row: [Vec<f32>; 2],
    /// Each row is split into `step` runs, so that adjacent descriptors read adjacent values.
    pooled: Vec<f32>,
}

impl OrientationPlanes {
    fn new(sift: Sift, height: usize, width: usize) -> Self {
        let stride = ((width + 5 * sift.cell).div_ceil(sift.step) + PADDING).next_multiple_of(PADDING) * sift.step;
        let plane_length = stride * (height + 5 * sift.cell);
        let allocate_planes = || vec![0.0; ORIENTATIONS * plane_length];
        let (image, row) = (vec![0.0; plane_length], [vec![0.0; stride], vec![0.0; stride]]);
        Self {
            sift,
            height,
            width,
            stride,
            plane_length,
            image,
            oriented: allocate_planes(),
            row,
            pooled: allocate_planes(),
        }
    }

    /// Returns the number of rows and columns of `oriented` that precede the strip's first pixel.
    fn get_margin(&self) -> usize {
        3 * self.sift.cell / 2 + self.sift.cell - 1
    }

    fn load_strip<S: Isa>(&mut self, isa: S, image: ArrayView2<f32>, rows: Range<usize>) {
        self.height = rows.len();
        let (margin, row_count) = (self.get_margin(), rows.len() + 5 * self.sift.cell - 2);
        // The rows of `oriented` that are inside the image.
        let inside = margin.saturating_sub(rows.start)..row_count.min(image.nrows() + margin - rows.start);
        for plane in self.oriented.chunks_exact_mut(self.plane_length) {
            plane[..inside.start * self.stride].fill(0.0);
            plane[inside.end * self.stride..row_count * self.stride].fill(0.0);
        }
        for (y, padded) in self.image.chunks_exact_mut(self.stride).enumerate().take(inside.end + 2).skip(inside.start)
        {
            let row = image.row((rows.start + y).saturating_sub(margin + 1).min(image.nrows() - 1));
            ndarray::aview_mut1(&mut padded[1..=self.width]).assign(&row);
            (padded[0], padded[self.width + 1]) = (padded[1], padded[self.width]);
        }
        self.bin_orientations(isa, inside);
        // Constants let the compiler unroll and vectorize the default configurations.
        match (self.sift.cell, self.sift.step) {
            (2, 1) => self.pool_cells(isa, || (2, 1)),
            (2, 2) => self.pool_cells(isa, || (2, 2)),
            (cell, step) => self.pool_cells(isa, || (cell, step)),
        }
    }

    #[inline(never)]
    fn bin_orientations<S: Isa>(&mut self, isa: S, rows: Range<usize>) {
        vectorized!(isa, {
            let (lanes, stride, zero) = (S::f32s::LEN, self.stride, S::f32s::splat(isa, 0.0));
            let margin = self.get_margin();
            let lane_indices = S::f32s::from_fn(isa, |lane| lane as f32);
            for y in rows {
                for x in (0..self.width).step_by(lanes) {
                    let load = inlined!(|position: usize| S::f32s::from_slice(
                        isa,
                        &self.image[y * stride + x + position..][..lanes]
                    ));
                    let (dx, dy) = (load(stride + 2) - load(stride), load(2 * stride + 1) - load(1));
                    let magnitude =
                        lane_indices.simd_lt((self.width - x) as f32).select((dx * dx + dy * dy).sqrt(), zero);
                    let direction = compute_direction::<S>(dx, dy);
                    for t in 0..ORIENTATIONS {
                        // Directions range from -4 to 4, and their differences wrap around.
                        let difference = (direction - t as f32).abs();
                        let difference = difference.min((difference - 8.0).abs());
                        let output = &mut self.oriented[t * self.plane_length + y * stride + margin + x..][..lanes];
                        (magnitude - magnitude * difference).max(zero).store_slice(output);
                    }
                }
            }
        })
    }

    #[inline(never)]
    fn pool_cells<S: Isa>(&mut self, isa: S, get_cell_and_step: impl Fn() -> (usize, usize)) {
        vectorized!(isa, {
            let (cell, step) = get_cell_and_step();
            let (root, lanes, stride) = (self.sift.root, S::f32s::LEN, self.stride);
            let apply_window = inlined!(|values: &[f32], spacing: usize| {
                let mut sum = S::f32s::splat(isa, 0.0);
                for tap in 0..2 * cell - 1 {
                    let weight = (cell - tap.abs_diff(cell - 1)) as f32;
                    sum = S::f32s::from_slice(isa, &values[tap * spacing..][..lanes]).mul_add(weight, sum);
                }
                sum
            });
            let ([vertical_sums, horizontal_sums], width) = (&mut self.row, self.width + 3 * cell);
            let is_read = |y: usize| (0..CELLS).any(|row| y >= row * cell && (y - row * cell).is_multiple_of(step));
            for y in (0..self.height + 3 * cell).filter(|&y| is_read(y)) {
                for start in (y * stride..).step_by(self.plane_length).take(ORIENTATIONS) {
                    for x in (0..width + 2 * cell - 2).step_by(lanes) {
                        apply_window(&self.oriented[start + x..], stride).store_slice(&mut vertical_sums[x..][..lanes]);
                    }
                    let output = &mut self.pooled[start..][..stride];
                    for x in (0..width).step_by(lanes) {
                        let (sum, output) = (
                            apply_window(&vertical_sums[x..], 1),
                            if step == 1 { &mut *output } else { &mut *horizontal_sums },
                        );
                        if root { sum.sqrt() } else { sum }.store_slice(&mut output[x..][..lanes]);
                    }
                    for (phase, run) in output.chunks_exact_mut(stride / step).enumerate().filter(|_| step > 1) {
                        for (value, group) in run.iter_mut().zip(horizontal_sums.chunks_exact(step)) {
                            *value = group[phase];
                        }
                    }
                }
            }
        })
    }

    /// Passes the normalized bins of each vector of adjacent descriptors to `sink`, with those descriptors' indices.
    #[inline(always)]
    fn for_each_vector<S: Isa>(&self, isa: S, mut sink: impl FnMut(&[S::f32s; SIFT_BINS], Range<usize>)) {
        let (Sift { cell, step, root }, lanes, zero) = (self.sift, S::f32s::LEN, S::f32s::splat(isa, 0.0));
        let cells: [(usize, f32); CELLS * CELLS] = std::array::from_fn(|index| {
            let (row, column) = (index / CELLS, index % CELLS);
            let weight = (-((row as f32 - 1.5).powi(2) + (column as f32 - 1.5).powi(2)) / 8.0).exp();
            let offset = row * cell * self.stride + column * cell % step * (self.stride / step) + column * cell / step;
            (offset, if root { weight.sqrt() } else { weight })
        });
        let normalize = inlined!(|bins: &mut [S::f32s; SIFT_BINS], limit: f32| {
            let mut squares = [zero; 4];
            for bins in bins.as_chunks::<4>().0 {
                for (sum, &bin) in squares.iter_mut().zip(bins) {
                    *sum = bin.mul_add(bin, *sum);
                }
            }
            let scale = (squares[0] + squares[1] + squares[2] + squares[3] + EPSILON).sqrt().recip();
            for bin in bins {
                *bin = (*bin * scale).min(limit);
            }
        });
        let planes: [_; ORIENTATIONS] =
            std::array::from_fn(|t| &self.pooled[t * self.plane_length..][..self.plane_length]);
        let (columns, mut bins) = (self.width.div_ceil(step), [zero; SIFT_BINS]);
        for (row, y) in (0..self.height).step_by(step).enumerate() {
            for column in (0..columns).step_by(lanes) {
                for (bins, &(offset, weight)) in bins.as_chunks_mut::<ORIENTATIONS>().0.iter_mut().zip(&cells) {
                    let start = y * self.stride + offset + column;
                    for (bin, plane) in bins.iter_mut().zip(planes) {
                        *bin = S::f32s::from_slice(isa, &plane[start..start + lanes]) * weight;
                    }
                }
                // The planes hold square roots already, and their L2 norm is the root of the bins' L1 norm.
                if !root {
                    normalize(&mut bins, 0.2);
                }
                normalize(&mut bins, 1.0);
                sink(&bins, row * columns + column..row * columns + columns.min(column + lanes));
            }
        }
    }
}

/// Returns the direction of a gradient in eighths of a turn, from -4 to 4, to within 2·10⁻⁵.
#[inline(always)]
fn compute_direction<S: Isa>(dx: S::f32s, dy: S::f32s) -> S::f32s {
    // Abramowitz and Stegun 4.4.47: an odd polynomial for the arc tangent on [0, 1].
    const ARC_TANGENT: [f32; 5] = [0.020_835_1, -0.085_133, 0.180_141, -0.330_299_5, 0.999_866];
    let (x, y) = (dx.abs(), dy.abs());
    let slope = x.min(y) / x.max(y).max(EPSILON);
    let mut series = S::f32s::splat(dx.token(), 0.0);
    for coefficient in ARC_TANGENT {
        series = series.mul_add(slope * slope, coefficient / std::f32::consts::FRAC_PI_4);
    }
    let octant = series * slope;
    let quadrant = y.simd_gt(x).select(-octant + 2.0, octant);
    dx.simd_lt(0.0).select(-quadrant + 4.0, quadrant).copysign(dy)
}
