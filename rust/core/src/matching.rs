//! Energies and alignments on a single grid.

use ndarray::{Array2, Array3, ArrayView3, ArrayView4};

use crate::{
    DescriptorStack, Result, Runtime, WarpParams,
    centered::Centers,
    error::{check_limit, check_not_empty, check_shape},
    image::{Image, Size},
    methods::{Job, Solution, Solver},
    params::Problem,
    runtime::Workload,
    sad::compute_pixel_distance,
};

const MAX_PAIRS: u64 = 1 << 30;
const MAX_CENTER: u64 = 1 << 20;

/// Returns the energy of each source (rows) against each target (columns).
///
/// # Errors
/// [`ChannelMismatch`](crate::Error::ChannelMismatch), [`InvalidParameter`](crate::Error::InvalidParameter),
/// [`InfeasibleBand`](crate::Error::InfeasibleBand), [`Interrupted`](crate::Error::Interrupted), or an error for
/// which [`is_limit`](crate::Error::is_limit) is true.
///
/// # Examples
/// ```
/// use facewarp_core::{DescriptorStack, Method, Runtime, WarpParams, compute_energies, ndarray::{Array4, array}};
///
/// let images = Array4::from_shape_fn((2, 3, 4, 1), |(index, ..)| 20 * index as u8);
/// let images = DescriptorStack::new(images.view())?;
/// let energies = compute_energies(&images, &images, &WarpParams::new(Method::None), &Runtime::default())?;
/// assert_eq!(energies, array![[0.0, 240.0], [240.0, 0.0]]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn compute_energies(
    sources: &DescriptorStack,
    targets: &DescriptorStack,
    params: &WarpParams,
    runtime: &Runtime,
) -> Result<Array2<f64>> {
    let problem = Problem::new(params, sources, targets)?;
    let problem = Solver::select_batch_size(problem, sources.len(), targets.len(), runtime);
    let pair_count = sources.len().saturating_mul(targets.len());
    check_limit("the number of pairs", pair_count as u64, MAX_PAIRS)?;
    let instruction_set = runtime.instruction_set;
    let create_state = || Solver::new(problem, instruction_set, false);
    let state_bytes = create_state().count_bytes()?;
    let images = Vec::from_iter((0..targets.len()).map(|index| targets.get_image(index)));
    let mut energies = vec![0.0; pair_count];
    let jobs = energies.chunks_mut(targets.len().max(1)).enumerate().flat_map(|(source, row)| {
        row.chunks_mut(problem.batch_size).zip(images.chunks(problem.batch_size)).map(move |batch| (source, batch))
    });
    let job_count = sources.len() * targets.len().div_ceil(problem.batch_size);
    let workload = Workload { jobs, job_count, create_state, state_bytes };
    runtime.run_jobs(workload, |solver, (source, (energies, targets)), worker| {
        let solutions = solver.solve(Job::new(sources.get_image(source), targets, worker))?;
        energies.iter_mut().zip(solutions).for_each(|(energy, solution)| *energy = solution.energy);
        Ok(())
    })?;
    Ok(Array2::from_shape_vec((sources.len(), targets.len()), energies).expect("there is one energy for each pair"))
}

/// A mapping from source pixels to target pixels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Alignment {
    /// The method's energy. For the tree methods, it is the mean over the trees.
    pub energy: f64,
    /// The (x, y) in the target of each source pixel, with shape (height, width, 2). In a band that is centered on a
    /// flow, it may be outside the target.
    pub mapping: Array3<i32>,
    /// A lower bound on the energy after each iteration of TRW-S or CTRW-S; empty for the other methods.
    pub lower_bounds: Vec<f64>,
}

impl Alignment {
    fn from_solution(solution: Solution, problem: &Problem, centers: Centers) -> Self {
        let Solution { energy, labels, lower_bounds } = solution;
        let Size { width, height } = problem.source;
        let positions = match problem.is_centered() {
            true => centers.convert_labels(&labels, problem.band),
            false => labels.into_iter().map(|(u, v)| [u as i32, v as i32]).collect(),
        };
        let mapping = Array3::from_shape_vec((height, width, 2), positions.into_flattened());
        Self { energy, mapping: mapping.expect("there is one label for each pixel"), lower_bounds }
    }
}

/// Aligns one source with each target. The solver's buffers are reused from one target to the next.
///
/// # Errors
/// Those of [`compute_energies`], and [`ShapeMismatch`](crate::Error::ShapeMismatch) unless `source` has one image.
///
/// # Examples
/// ```
/// use facewarp_core::{DescriptorStack, Method, Runtime, WarpParams, align_images, ndarray::{Array4, array, s}};
///
/// let target = Array4::from_shape_fn((1, 12, 20, 2), |(_, y, x, channel)| 10 * [x, y][channel] as u8);
/// let patch = DescriptorStack::new(target.slice(s![.., 3..8, 11..17, ..]))?;
/// let target = DescriptorStack::new(target.view())?;
/// let alignments = align_images(&patch, &target, &WarpParams::new(Method::Ctsdp), &Runtime::default())?;
/// assert_eq!(alignments[0].mapping.slice(s![0, 0, ..]), array![11, 3]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn align_images(
    source: &DescriptorStack,
    targets: &DescriptorStack,
    params: &WarpParams,
    runtime: &Runtime,
) -> Result<Vec<Alignment>> {
    let problem = Problem::new(params, source, targets)?;
    solve_alignments(problem, Input::from_images(source, targets)?, runtime)
}

/// A band whose center differs from pixel to pixel. It works with TSDP, CTSDP, TRW-S and CTRW-S.
///
/// The smoothness term applies to the total displacement, center included.
#[derive(Clone, Copy, Debug)]
pub struct CenteredBand<'a> {
    /// The (x, y) displacement at the center of each source pixel's band, with shape (height, width, 2).
    pub centers: ArrayView3<'a, i32>,
    /// The maximum `[x, y]` offset from the center. It replaces [`WarpParams::band`] and [`WarpParams::warp_range`].
    pub radius: [usize; 2],
    /// The value at which the smoothness term is truncated, which is also the cost of violating a constraint.
    /// At most 100,000,000.
    pub discontinuity_penalty: u64,
}

impl CenteredBand<'_> {
    fn copy_centers(&self, size: Size) -> Result<Vec<[i32; 2]>> {
        check_shape("centers", self.centers.shape(), &[size.height, size.width, 2])?;
        let max_center = self.centers.fold(0, |maximum, center| center.unsigned_abs().max(maximum));
        check_limit("the displacement of a center", max_center.into(), MAX_CENTER)?;
        Ok(self.centers.rows().into_iter().map(|center| [center[0], center[1]]).collect())
    }
}

/// Aligns one source with each target, within a band around a given flow.
///
/// A label outside the target has the maximum local distance, as an occluded pixel does.
///
/// # Errors
/// Those of [`align_images`]; [`UnsupportedMethod`](crate::Error::UnsupportedMethod);
/// [`InvalidParameter`](crate::Error::InvalidParameter) if `params.context` is not 1; and
/// [`ShapeMismatch`](crate::Error::ShapeMismatch) if the centers do not have the source's size.
///
/// # Examples
/// ```
/// use facewarp_core::{CenteredBand, DescriptorStack, Method, Runtime, WarpParams, align_in_band};
/// use facewarp_core::ndarray::{Array3, Array4, array, s};
///
/// let target = Array4::from_shape_fn((1, 4, 200, 1), |(_, _, x, _)| x as u8);
/// let source = DescriptorStack::new(target.slice(s![.., .., 152.., ..]))?;
/// let centers = Array3::from_shape_fn((4, 48, 2), |(.., axis)| [150, 0][axis]);
/// let band = CenteredBand { centers: centers.view(), radius: [3, 0], discontinuity_penalty: 100 };
/// let params = WarpParams::new(Method::Tsdp);
/// let alignments = align_in_band(&source, &DescriptorStack::new(target.view())?, &band, &params, &Runtime::default())?;
/// assert_eq!(alignments[0].mapping.slice(s![1, 0, ..]), array![152, 1]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn align_in_band(
    source: &DescriptorStack,
    targets: &DescriptorStack,
    band: &CenteredBand,
    params: &WarpParams,
    runtime: &Runtime,
) -> Result<Vec<Alignment>> {
    let problem =
        Problem::from_descriptors(params, source, targets)?.center_band(band.radius, band.discontinuity_penalty)?;
    let input = Input { centers: band.copy_centers(source.size)?, ..Input::from_images(source, targets)? };
    solve_alignments(problem, input, runtime)
}

/// Minimizes the energy with a cost volume as the data term.
///
/// With `band.radius` of `[rx, ry]`, `costs` has shape (height, width, 2·ry + 1, 2·rx + 1), and `costs[[y, x, v, u]]`
/// is the cost of displacing pixel (x, y) by its center plus (u - rx, v - ry). Costs are truncated at the threshold.
///
/// # Errors
/// Those of [`align_in_band`], and [`ShapeMismatch`](crate::Error::ShapeMismatch) or
/// [`EmptyArray`](crate::Error::EmptyArray) for `costs`.
///
/// # Examples
/// ```
/// use facewarp_core::{CenteredBand, Method, Runtime, WarpParams, align_cost_volume, ndarray::{Array3, Array4}};
///
/// // Every pixel but one has its lowest cost at a displacement of +1.
/// let mut costs = Array4::from_shape_fn((3, 5, 1, 3), |(.., u)| [9, 9, 0][u]);
/// costs[[1, 2, 0, 2]] = 12;
/// let centers = Array3::zeros((3, 5, 2));
/// let band = CenteredBand { centers: centers.view(), radius: [1, 0], discontinuity_penalty: 100 };
/// let alignment = align_cost_volume(costs.view(), &band, &WarpParams::new(Method::Trws), &Runtime::default())?;
/// assert_eq!((alignment.energy, alignment.mapping[[1, 2, 0]]), (12.0, 3));
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn align_cost_volume(
    costs: ArrayView4<u16>,
    band: &CenteredBand,
    params: &WarpParams,
    runtime: &Runtime,
) -> Result<Alignment> {
    check_not_empty("costs", costs.shape())?;
    let size = Size::try_new(costs.dim().1, costs.dim().0)?;
    let max_cost = costs.fold(0, |maximum, &cost| cost.max(maximum));
    let problem = Problem::from_sizes(params, size, size, max_cost.into())?
        .center_band(band.radius, band.discontinuity_penalty)?;
    check_shape("costs", costs.shape(), &[size.height, size.width, 2 * band.radius[1] + 1, 2 * band.radius[0] + 1])?;
    let costs = costs.as_standard_layout();
    let input = Input {
        source: Image::default(),
        targets: vec![Image::default()],
        centers: band.copy_centers(size)?,
        cost_volume: costs.as_slice(),
    };
    Ok(solve_alignments(problem, input, runtime)?.remove(0))
}

/// The data of one source's alignments. See [`Job`].
struct Input<'a> {
    source: Image<'a>,
    targets: Vec<Image<'a>>,
    centers: Vec<[i32; 2]>,
    cost_volume: Option<&'a [u16]>,
}

impl<'a> Input<'a> {
    fn from_images(source: &'a DescriptorStack, targets: &'a DescriptorStack) -> Result<Self> {
        let targets = (0..targets.len()).map(|index| targets.get_image(index)).collect();
        Ok(Self { source: source.get_only_image("source")?, targets, centers: Vec::new(), cost_volume: None })
    }
}

fn solve_alignments(problem: Problem, input: Input, runtime: &Runtime) -> Result<Vec<Alignment>> {
    let Input { source, targets, centers, cost_volume } = input;
    let centers =
        Centers { displacements: &centers, width: problem.source.width, first_row: 0, outside_cost: problem.threshold };
    let instruction_set = runtime.instruction_set;
    let create_state = || Solver::new(problem, instruction_set, true);
    let state_bytes = create_state().count_bytes()?;
    let mut alignments = vec![Alignment::default(); targets.len()];
    let jobs = targets.chunks(1).zip(&mut alignments);
    let workload = Workload { jobs, job_count: targets.len(), create_state, state_bytes };
    runtime.run_jobs(workload, |solver, (target, alignment), worker| {
        let solution = solver.solve(Job { centers, cost_volume, ..Job::new(source, target, worker) })?.remove(0);
        *alignment = Alignment::from_solution(solution, &problem, centers);
        Ok(())
    })?;
    Ok(alignments)
}

/// Returns each source pixel's local distance under `mapping`, with the threshold and context of `params`.
/// A pixel that maps outside the target has the maximum local distance.
///
/// # Errors
/// [`ShapeMismatch`](crate::Error::ShapeMismatch) unless both stacks have one image and `mapping` has shape
/// (source height, source width, 2); [`ChannelMismatch`](crate::Error::ChannelMismatch); and
/// [`InvalidParameter`](crate::Error::InvalidParameter).
///
/// # Examples
/// ```
/// use facewarp_core::{DescriptorStack, Method, WarpParams, compute_local_distances, ndarray::array};
///
/// let image = array![[[[10], [50], [255]]]];
/// let image = DescriptorStack::new(image.view())?;
/// let mapping = array![[[1, 0], [1, 0], [0, 0]]];
/// let distances = compute_local_distances(&image, &image, mapping.view(), &WarpParams::new(Method::Zow))?;
/// assert_eq!(distances, array![[40, 0, 178]]);
/// # Ok::<(), facewarp_core::Error>(())
/// ```
pub fn compute_local_distances(
    source: &DescriptorStack,
    target: &DescriptorStack,
    mapping: ArrayView3<i32>,
    params: &WarpParams,
) -> Result<Array2<u32>> {
    let problem = Problem::from_descriptors(params, source, target)?;
    let Size { width, height } = problem.source;
    check_shape("mapping", mapping.shape(), &[height, width, 2])?;
    let (source, target) = (source.get_only_image("source")?, target.get_only_image("target")?);
    let (x_axis, y_axis) = (problem.x_axis(), problem.y_axis());
    let (threshold, radius) = ((problem.threshold / 2) as u32, problem.context_radius.cast_signed());
    Ok(Array2::from_shape_fn((height, width), |(j, i)| {
        let [u, v] = [0, 1].map(|axis| mapping[[j, i, axis]] as isize);
        let (i, j) = (i.cast_signed(), j.cast_signed());
        if !(x_axis.contains_pair(i, u) && y_axis.contains_pair(j, v)) {
            return threshold;
        }
        let (mut sum, mut count) = (0, 0);
        for dy in (-radius..=radius).filter(|dy| y_axis.contains_pair(j + dy, v + dy)) {
            for dx in (-radius..=radius).filter(|dx| x_axis.contains_pair(i + dx, u + dx)) {
                let a = source.get_words((i + dx).cast_unsigned(), (j + dy).cast_unsigned());
                let b = target.get_words((u + dx).cast_unsigned(), (v + dy).cast_unsigned());
                sum += compute_pixel_distance(a, b, problem.word_count).min(threshold);
                count += 1;
            }
        }
        (2 * sum + count) / (2 * count)
    }))
}
