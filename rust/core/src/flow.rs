//! Coarse-to-fine warping, with time and memory linear in the number of pixels.
//!
//! Each pyramid level averages 2×2 descriptors of the finer one. From the coarsest level to the finest, and in both
//! directions:
//!
//! 1. Solve in a band that is centered on the previous level's upsampled flow. The grid is cut into independent strips
//!    of rows, which bounds the solver's memory and lets threads share one pair.
//! 2. Refine each label to sub-pixel precision with an equiangular fit.
//! 3. Smooth the flow by normalized convolution, weighted by forward-backward consistency. That also fills occlusions.
//!
//! The floating-point steps use only correctly rounded operations in a fixed order, so the result is identical on
//! every instruction set and for any number of threads.

use ndarray::Array3;

use crate::{
    Alignment, DescriptorStack, InstructionSet, Method, Result, Runtime, WarpParams,
    centered::Centers,
    error::{check_parameter, check_shape},
    image::{GROUP_WORDS, Image, MAX_SIDE, Size},
    isa::Isa,
    methods::{Job, Solver},
    params::Problem,
    runtime::{Worker, Workload},
    sad::sum_pixel_distances,
};

/// The pyramid ends at the first level whose longer side is at most this.
const MAX_COARSEST_SIDE: usize = 32;
/// The `[x, y]` band radii. A row of 15 labels is one 256-bit vector, so a smaller x radius would save no time.
const COARSEST_RADIUS: [usize; 2] = [7, 7];
const INTERMEDIATE_RADIUS: [usize; 2] = [7, 3];
const FINEST_RADIUS: [usize; 2] = [7, 2];
const MAX_STRIP_HEIGHT: usize = 64;
/// A level with fewer pixels than this, over all pairs, takes less time than starting threads.
const MIN_PARALLEL_PIXELS: usize = 1 << 14;
/// The squared forward-backward error, in pixels², at which a pixel's weight has fallen to 1/4.
const SQUARED_TOLERANCE: f32 = 0.36;
const MIN_WEIGHT: f32 = 0.001;
/// The weight of a pixel that maps outside the other image.
const OUTSIDE_WEIGHT: f32 = 0.01;
/// The ratio between adjacent taps of the exponential smoothing kernel, on the finest level and on the others.
const FINEST_DECAY: f32 = 0.625;
const COARSE_DECAY: f32 = 0.75;

/// The parameters of [`compute_flows`]. Costs are in units of L1 distance between descriptors.
#[derive(Clone, Copy, Debug)]
pub struct FlowParams {
    /// TSDP, CTSDP, TRW-S or CTRW-S.
    pub method: Method,
    /// See [`WarpParams::threshold`].
    pub threshold: Option<u64>,
    /// See [`WarpParams::penalty`].
    pub penalty: u64,
    /// See [`CenteredBand::discontinuity_penalty`](crate::CenteredBand::discontinuity_penalty).
    pub discontinuity_penalty: u64,
    /// The maximum `[x, y]` displacement, which may be infinite. `[f32::INFINITY, 0.0]` suits rectified stereo.
    pub max_displacement: [f32; 2],
    /// The maximum number of iterations of TRW-S and CTRW-S on each level.
    pub iterations: usize,
}

impl FlowParams {
    /// Returns the defaults for descriptors that are about `distance_scale` apart when they are unrelated.
    pub fn new(method: Method, distance_scale: u64) -> Self {
        Self {
            method,
            threshold: Some(distance_scale.saturating_add(distance_scale / 5)),
            penalty: distance_scale.div_ceil(10),
            discontinuity_penalty: distance_scale.div_ceil(10).saturating_mul(10),
            max_displacement: [f32::INFINITY; 2],
            iterations: 3,
        }
    }
}

/// The dense correspondence between two images.
#[derive(Clone, Debug, PartialEq)]
pub struct Flow {
    /// The (x, y) displacement from each source pixel to the target, with shape (height, width, 2).
    pub forward: Array3<f32>,
    /// The displacement from each target pixel to the source.
    pub backward: Array3<f32>,
    /// The finest level's forward labels, before refinement. Its energy and bounds are sums over the strips.
    pub alignment: Alignment,
}

/// Computes the flow between one source and each target, coarse to fine. All images have the same size.
///
/// The coarsest level finds displacements of at least a fifth of the longer side.
///
/// # Errors
/// Those of [`align_in_band`](crate::align_in_band); [`ShapeMismatch`](crate::Error::ShapeMismatch) if the sizes differ;
/// and [`InvalidParameter`](crate::Error::InvalidParameter) if `max_displacement` is negative or NaN.
///
/// # Examples
/// ```
/// use facewarp_core::{DescriptorStack, FlowParams, Method, Runtime, compute_flows, ndarray::{Array4, s}};
///
/// let scene = Array4::from_shape_simple_fn((1, 70, 120, 8), || fastrand::u8(..));
/// let source = DescriptorStack::new(scene.slice(s![.., 4.., 20.., ..]))?;
/// let target = DescriptorStack::new(scene.slice(s![.., ..66, ..100, ..]))?;
/// let flows = compute_flows(&source, &target, &FlowParams::new(Method::Ctsdp, 680), &Runtime::default())?;
/// assert_eq!(flows[0].forward.slice(s![30, 40, ..]).mapv(f32::round).to_vec(), [20.0, 4.0]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn compute_flows(
    source: &DescriptorStack,
    targets: &DescriptorStack,
    params: &FlowParams,
    runtime: &Runtime,
) -> Result<Vec<Flow>> {
    let Size { width, height } = source.size;
    source.get_only_image("source")?;
    check_shape("each target", &[targets.size.height, targets.size.width], &[height, width])?;
    let limit = params.max_displacement;
    check_parameter("max_displacement", limit, limit.iter().all(|&limit| limit >= 0.0), "nonnegative")?;

    let mut pyramid: Vec<[DescriptorStack; 2]> = Vec::new();
    loop {
        let stacks = pyramid.last().map_or([source, targets], |stacks| stacks.each_ref());
        if stacks[0].size.width.max(stacks[0].size.height) <= MAX_COARSEST_SIDE {
            break;
        }
        pyramid.push(stacks.map(DescriptorStack::downsample));
    }
    let coarsest_index = pyramid.len();
    let mut estimates = Vec::new();
    for index in (0..=coarsest_index).rev() {
        let stacks = pyramid.pop();
        let [source, targets] = stacks.as_ref().map_or([source, targets], |stacks| stacks.each_ref());
        let level = Level::new(source, targets, params, index, index == coarsest_index)?;
        let is_small = source.size.pixel_count() * targets.len() < MIN_PARALLEL_PIXELS;
        let runtime = Runtime { thread_count: if is_small { 1 } else { runtime.thread_count }, ..*runtime };
        let matches = level.match_pairs(&estimates, &runtime)?;
        estimates = level.smooth_pairs(matches, &runtime)?;
    }
    let to_array = |field: Field| {
        Array3::from_shape_vec((height, width, 2), field.vectors.into_flattened())
            .expect("there is one vector for each pixel")
    };
    let to_flow = |Estimate { fields, alignment, .. }| {
        let [forward, backward] = fields.map(to_array);
        Flow { forward, backward, alignment }
    };
    Ok(estimates.into_iter().map(to_flow).collect())
}

/// A displacement for each pixel, in row-major order.
struct Field {
    size: Size,
    vectors: Vec<[f32; 2]>,
}

impl Field {
    /// Interpolates bilinearly, with the border replicated.
    #[inline(always)]
    fn sample(&self, x: f32, y: f32) -> [f32; 2] {
        let split = |position: f32, length: usize| {
            let last = length as i32 - 1;
            let position = position.max(0.0).min(last as f32);
            let lower = position as i32;
            (lower as usize, last.min(lower + 1) as usize, position - lower as f32)
        };
        let (left, right, x_fraction) = split(x, self.size.width);
        let (top, bottom, y_fraction) = split(y, self.size.height);
        let interpolate_row = |j: usize| {
            let row = &self.vectors[j * self.size.width..];
            interpolate(row[left], row[right], x_fraction)
        };
        interpolate(interpolate_row(top), interpolate_row(bottom), y_fraction)
    }
}

#[inline(always)]
fn interpolate<const N: usize>(a: [f32; N], b: [f32; N], fraction: f32) -> [f32; N] {
    std::array::from_fn(|index| a[index] + fraction * (b[index] - a[index]))
}

/// One pair's result on one level.
struct Estimate {
    /// Forward and backward.
    fields: [Field; 2],
    /// The mean local distance of both directions, rounded down.
    mean_distance: u64,
    alignment: Alignment,
}

/// The solution for some rows of one direction.
#[derive(Clone, Default)]
struct StripMatch {
    positions: Vec<[i32; 2]>,
    vectors: Vec<[f32; 2]>,
    distance_sum: u64,
    energy: f64,
    lower_bounds: Vec<f64>,
}

/// The inputs of one strip.
struct Strip<'a> {
    source: Image<'a>,
    target: Image<'a>,
    rows: std::ops::Range<usize>,
    /// The coarser level's field and mean local distance.
    previous: Option<(&'a Field, u64)>,
}

struct Level<'a> {
    source: &'a DescriptorStack<'a>,
    targets: &'a DescriptorStack<'a>,
    problem: Problem,
    /// In this level's pixels.
    max_displacement: [f32; 2],
    max_center: [i32; 2],
    decay: f32,
}

impl<'a> Level<'a> {
    fn new(
        source: &'a DescriptorStack,
        targets: &'a DescriptorStack,
        params: &FlowParams,
        index: usize,
        is_coarsest: bool,
    ) -> Result<Self> {
        let FlowParams { method, threshold, penalty, iterations, .. } = *params;
        let max_displacement = params.max_displacement.map(|limit| limit.min(MAX_SIDE as f32) / (1 << index) as f32);
        let max_label = max_displacement.map(|limit| limit.ceil() as usize);
        let radius = match index {
            _ if is_coarsest => COARSEST_RADIUS,
            0 => FINEST_RADIUS,
            _ => INTERMEDIATE_RADIUS,
        };
        let radius = [0, 1].map(|axis| radius[axis].min(max_label[axis]));
        let warp_params = WarpParams { threshold, penalty, iterations, ..WarpParams::new(method) };
        Ok(Self {
            source,
            targets,
            problem: Problem::from_descriptors(&warp_params, source, targets)?
                .center_band(radius, params.discontinuity_penalty)?,
            max_displacement,
            max_center: [0, 1].map(|axis| (max_label[axis] - radius[axis]) as i32),
            decay: if index == 0 { FINEST_DECAY } else { COARSE_DECAY },
        })
    }

    /// Returns the problem of a strip of `height` rows.
    fn get_strip_problem(&self, height: usize) -> Problem {
        Problem { source: Size { height, ..self.problem.source }, ..self.problem }
    }

    /// Matches every pair in both directions. `previous` is empty on the coarsest level.
    fn match_pairs(&self, previous: &'a [Estimate], runtime: &Runtime) -> Result<Vec<Estimate>> {
        let size = self.problem.source;
        let strip_height = size.height.div_ceil(size.height.div_ceil(MAX_STRIP_HEIGHT));
        let field_count = 2 * self.targets.len();
        // The last strips may be shorter. They come last, so that each thread replaces its solver at most once.
        let mut matches = vec![StripMatch::default(); size.height.div_ceil(strip_height) * field_count];
        let instruction_set = runtime.instruction_set;
        let create_solver = |height| Solver::new(self.get_strip_problem(height), instruction_set, true);
        let workload = Workload {
            job_count: matches.len(),
            jobs: matches.iter_mut().enumerate(),
            create_state: || create_solver(strip_height),
            state_bytes: create_solver(strip_height).count_bytes()?,
        };
        runtime.run_jobs(workload, |solver, (job, result), worker| {
            let (pair, direction) = (job % field_count / 2, job % 2);
            let first_row = job / field_count * strip_height;
            let images = [self.source.get_image(0), self.targets.get_image(pair)];
            let strip = Strip {
                source: images[direction],
                target: images[1 - direction],
                rows: first_row..size.height.min(first_row + strip_height),
                previous: previous.get(pair).map(|estimate| (&estimate.fields[direction], estimate.mean_distance)),
            };
            if solver.problem().source.height != strip.rows.len() {
                *solver = create_solver(strip.rows.len());
            }
            *result = self.match_strip(&strip, solver, instruction_set, worker)?;
            Ok(())
        })?;
        let join_pair = |pair: usize| {
            let [forward, backward] = [0, 1].map(|direction| {
                join_strips(matches[2 * pair + direction..].iter_mut().step_by(field_count).map(std::mem::take))
            });
            let mapping = Array3::from_shape_vec((size.height, size.width, 2), forward.positions.into_flattened());
            Estimate {
                fields: [forward.vectors, backward.vectors].map(|vectors| Field { size, vectors }),
                mean_distance: (forward.distance_sum + backward.distance_sum) / (2 * size.pixel_count() as u64),
                alignment: Alignment {
                    energy: forward.energy,
                    mapping: mapping.expect("there is one label for each pixel"),
                    lower_bounds: forward.lower_bounds,
                },
            }
        };
        Ok((0..self.targets.len()).map(join_pair).collect())
    }

    fn match_strip(
        &self,
        strip: &Strip<'a>,
        solver: &mut Solver,
        instruction_set: InstructionSet,
        worker: &Worker,
    ) -> Result<StripMatch> {
        let displacements = with_isa!(instruction_set, isa => vectorized!(isa, self.compute_centers(strip)));
        // A label outside the target costs 1.5 times the mean local distance, so that it beats a wrong match.
        let outside_cost =
            strip.previous.map_or(self.problem.threshold, |(_, mean_distance)| 2 * (3 * mean_distance / 2));
        let first_row = strip.rows.start;
        let centers =
            Centers { displacements: &displacements, width: self.problem.source.width, first_row, outside_cost };
        let targets = [strip.target];
        let solution =
            solver.solve(Job { centers, ..Job::new(strip.source.skip_rows(first_row), &targets, worker) })?.remove(0);
        let positions = centers.convert_labels(&solution.labels, self.problem.band);
        let (vectors, distance_sum) = {
            let positions = &positions[..];
            // A constant word count removes most of the bounds checks and loops for SIFT.
            with_isa!(instruction_set.limit_to_256_bits(), isa => vectorized!(isa, match self.problem.word_count {
                GROUP_WORDS => self.refine_positions(isa, strip, positions, GROUP_WORDS),
                word_count => self.refine_positions(isa, strip, positions, word_count),
            }))
        };
        Ok(StripMatch {
            positions,
            vectors,
            distance_sum,
            energy: solution.energy,
            lower_bounds: solution.lower_bounds,
        })
    }

    /// Upsamples and rounds the previous level's field.
    #[inline(always)]
    fn compute_centers(&self, strip: &Strip) -> Vec<[i32; 2]> {
        let width = self.problem.source.width;
        let mut centers = vec![[0; 2]; strip.rows.len() * width];
        let Some((field, _)) = strip.previous else { return centers };
        for (j, row) in strip.rows.clone().zip(centers.chunks_exact_mut(width)) {
            for (i, center) in row.iter_mut().enumerate() {
                let vector = field.sample(0.5 * i as i32 as f32 - 0.25, 0.5 * j as i32 as f32 - 0.25);
                for axis in 0..2 {
                    let limit = self.max_center[axis];
                    center[axis] = ((2.0 * vector[axis]).round_ties_even() as i32).max(-limit).min(limit);
                }
            }
        }
        centers
    }

    /// Returns the sub-pixel displacements, and the sum of the local distances.
    ///
    /// On each axis, a symmetric V is fitted to the distances at offsets of -1, 0 and 1. Each outer distance is the mean
    /// of shifting the target one way and the source the other, so identical images have an offset of exactly 0.
    #[inline(always)]
    fn refine_positions<S: Isa>(
        &self,
        isa: S,
        strip: &Strip<'a>,
        positions: &[[i32; 2]],
        word_count: usize,
    ) -> (Vec<[f32; 2]>, u64) {
        let Problem { source: size, threshold, .. } = self.problem;
        // The center, then its neighbors to the left, right, top and bottom, with the border replicated.
        let get_cross = inlined!(|image: Image<'a>, x: i32, y: i32| {
            let clamp = |position: i32, length: usize| position.max(0).min(length as i32 - 1) as usize;
            let [left, center, right] = [clamp(x - 1, size.width), clamp(x, size.width), clamp(x + 1, size.width)];
            let [top, middle, bottom] = [clamp(y - 1, size.height), clamp(y, size.height), clamp(y + 1, size.height)];
            let get_words = |x, y| image.get_descriptor(x, y, word_count);
            [
                get_words(center, middle),
                get_words(left, middle),
                get_words(right, middle),
                get_words(center, top),
                get_words(center, bottom),
            ]
        });
        let mut vectors = vec![[0.0; 2]; positions.len()];
        let mut distance_sum = 0;
        let rows = positions.chunks_exact(size.width).zip(vectors.chunks_exact_mut(size.width));
        for (j, (positions, vectors)) in strip.rows.clone().zip(rows) {
            for (i, (&[u, v], vector)) in positions.iter().zip(vectors).enumerate() {
                let (source, target) = (get_cross(strip.source, i as i32, j as i32), get_cross(strip.target, u, v));
                let distance = sum_pixel_distances(isa, [[source[0], target[0]]], word_count) as i32;
                distance_sum += (distance as u64).min(threshold / 2);
                for (axis, displacement) in [u - i as i32, v - j as i32].into_iter().enumerate() {
                    let (before, after) = (2 * axis + 1, 2 * axis + 2);
                    let lower =
                        sum_pixel_distances(isa, [[source[0], target[before]], [source[after], target[0]]], word_count)
                            as i32;
                    let upper =
                        sum_pixel_distances(isa, [[source[0], target[after]], [source[before], target[0]]], word_count)
                            as i32;
                    let slope = lower.max(upper) - 2 * distance;
                    let offset = if slope > 0 { (lower - upper) as f32 / (2 * slope) as f32 } else { 0.0 };
                    vector[axis] = displacement as f32 + offset.clamp(-0.5, 0.5);
                }
            }
        }
        (vectors, distance_sum)
    }

    fn smooth_pairs(&self, mut estimates: Vec<Estimate>, runtime: &Runtime) -> Result<Vec<Estimate>> {
        let mut results = vec![Vec::new(); 2 * estimates.len()];
        let state_bytes = self.problem.source.pixel_count() * size_of::<[f32; 4]>();
        let workload = Workload {
            job_count: results.len(),
            jobs: results.iter_mut().enumerate(),
            create_state: Vec::new,
            state_bytes,
        };
        let instruction_set = runtime.instruction_set;
        runtime.run_jobs(workload, |sums, (job, result), _| {
            let fields = &estimates[job / 2].fields;
            let (field, reverse) = (&fields[job % 2], &fields[1 - job % 2]);
            let limit = self.max_displacement;
            *result = with_isa!(instruction_set, isa => vectorized!(isa, {
                weight_by_consistency(field, reverse, sums);
                smooth_exponentially(sums, field.size.width, self.decay);
                let normalize = |&[x, y, weight, _]: &[f32; 4]| {
                    [(x / weight).max(-limit[0]).min(limit[0]), (y / weight).max(-limit[1]).min(limit[1])]
                };
                sums.iter().map(normalize).collect()
            }));
            Ok(())
        })?;
        for (field, vectors) in estimates.iter_mut().flat_map(|estimate| &mut estimate.fields).zip(results) {
            field.vectors = vectors;
        }
        Ok(estimates)
    }
}

/// Concatenates consecutive strips. A strip that converged early contributes its last bound to the later iterations.
fn join_strips(strips: impl Iterator<Item = StripMatch>) -> StripMatch {
    let join = |mut joined: StripMatch, strip: StripMatch| {
        joined.positions.extend(strip.positions);
        joined.vectors.extend(strip.vectors);
        joined.distance_sum += strip.distance_sum;
        joined.energy += strip.energy;
        let iteration_count = joined.lower_bounds.len().max(strip.lower_bounds.len());
        let get_bound = |bounds: &[f64], iteration: usize| bounds[iteration.min(bounds.len() - 1)];
        let sum_bounds =
            |iteration| get_bound(&joined.lower_bounds, iteration) + get_bound(&strip.lower_bounds, iteration);
        joined.lower_bounds = (0..iteration_count).map(sum_bounds).collect();
        joined
    };
    strips.reduce(join).expect("a grid has at least one strip")
}

/// Writes (w·x, w·y, w, 0) for each vector of `field`. The weight w falls with the forward-backward error.
#[inline(always)]
fn weight_by_consistency(field: &Field, reverse: &Field, output: &mut Vec<[f32; 4]>) {
    let Size { width, height } = field.size;
    output.resize(field.vectors.len(), [0.0; 4]);
    let [right_edge, bottom_edge] = [width, height].map(|length| length as f32 - 0.5);
    for (j, (vectors, output)) in field.vectors.chunks_exact(width).zip(output.chunks_exact_mut(width)).enumerate() {
        for (i, (&[dx, dy], output)) in vectors.iter().zip(output).enumerate() {
            let (x, y) = (i as i32 as f32 + dx, j as i32 as f32 + dy);
            let weight = if (-0.5..=right_edge).contains(&x) && (-0.5..=bottom_edge).contains(&y) {
                let [reverse_dx, reverse_dy] = reverse.sample(x, y);
                let (error_x, error_y) = (dx + reverse_dx, dy + reverse_dy);
                let root = SQUARED_TOLERANCE / (SQUARED_TOLERANCE + (error_x * error_x + error_y * error_y));
                root * root + MIN_WEIGHT
            } else {
                OUTSIDE_WEIGHT
            };
            *output = [weight * dx, weight * dy, weight, 0.0];
        }
    }
}

/// Applies a first-order recursive filter rightwards, leftwards, downwards and upwards.
#[inline(always)]
fn smooth_exponentially(values: &mut [[f32; 4]], width: usize, decay: f32) {
    for row in values.chunks_exact_mut(width) {
        let mut state = row[0];
        for value in &mut row[1..] {
            state = interpolate(*value, state, decay);
            *value = state;
        }
        for value in row[..width - 1].iter_mut().rev() {
            state = interpolate(*value, state, decay);
            *value = state;
        }
    }
    let height = values.len() / width;
    let downwards = (1..height).map(|j| [j, j - 1]);
    for rows in downwards.chain((1..height).rev().map(|j| [j - 1, j])) {
        let [row, previous] =
            values.get_disjoint_mut(rows.map(|j| j * width..(j + 1) * width)).expect("the rows are distinct");
        for (value, &state) in row.as_flattened_mut().iter_mut().zip(previous.as_flattened()) {
            [*value] = interpolate([*value], [state], decay);
        }
    }
}
