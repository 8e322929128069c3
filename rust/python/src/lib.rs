//! The Python binding. Each function borrows its arrays, releases the GIL and calls the core.
//!
//! The `FromPyObject` structs read Python attributes by name.

use std::cell::Cell;

use facewarp_core::{self as core, DescriptorStack, ndarray::Axis};
use numpy::{IntoPyArray, PyArray2, PyArray3, PyArray4};
use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3, PyReadonlyArray4};
use pyo3::{import_exception, prelude::*};

import_exception!(facewarp.errors, InputError);
import_exception!(facewarp.errors, LimitError);

fn convert_error(error: core::Error) -> PyErr {
    if error.is_limit() { LimitError::new_err(error.to_string()) } else { InputError::new_err(error.to_string()) }
}

/// `facewarp.warping.kernels.Runtime`.
#[derive(FromPyObject)]
struct Runtime {
    thread_count: usize,
    /// `None` selects the fastest.
    instruction_set: Option<String>,
}

impl Runtime {
    /// Runs `job` without the GIL, and cancels it when a signal handler raises, as the one for Ctrl-C does.
    fn run_detached<T: Send>(
        self,
        py: Python,
        job: impl FnOnce(&core::Runtime) -> core::Result<T> + Send,
    ) -> PyResult<T> {
        let instruction_set = match self.instruction_set {
            Some(name) => core::InstructionSet::from_name(&name).map_err(convert_error)?,
            None => core::InstructionSet::detect_best(),
        };
        py.detach(|| {
            let signal_error = Cell::new(None);
            let is_interrupted =
                &|| Python::attach(|py| py.check_signals()).map_err(|error| signal_error.set(Some(error))).is_err();
            job(&core::Runtime { instruction_set, thread_count: self.thread_count, is_interrupted })
                .map_err(|error| signal_error.take().unwrap_or_else(|| convert_error(error)))
        })
    }
}

#[derive(FromPyObject, Clone, Copy)]
enum Radius {
    BothAxes(usize),
    PerAxis([usize; 2]),
}

impl Radius {
    fn to_array(self) -> [usize; 2] {
        match self {
            Self::BothAxes(radius) => [radius; 2],
            Self::PerAxis(radii) => radii,
        }
    }
}

/// `facewarp.warping.params.WarpParams`. `None` selects the method's default, except for `threshold`.
#[derive(FromPyObject)]
struct WarpParams {
    method: String,
    threshold: Option<u64>,
    penalty: Option<u64>,
    warp_range: Option<Radius>,
    band: Option<Radius>,
    context: usize,
    iterations: Option<usize>,
}

impl WarpParams {
    fn resolve(&self) -> core::Result<core::WarpParams> {
        let defaults = core::WarpParams::new(self.method.parse()?);
        Ok(core::WarpParams {
            threshold: self.threshold,
            penalty: self.penalty.unwrap_or(defaults.penalty),
            warp_range: self.warp_range.map_or(defaults.warp_range, Radius::to_array),
            band: self.band.map(Radius::to_array),
            context: self.context,
            iterations: self.iterations.unwrap_or(defaults.iterations),
            ..defaults
        })
    }
}

/// `facewarp.warping.kernels.CenteredBand`.
#[derive(FromPyObject)]
struct CenteredBand<'py> {
    centers: PyReadonlyArray3<'py, i32>,
    radius: [usize; 2],
    discontinuity_penalty: u64,
}

impl CenteredBand<'_> {
    fn as_core(&self) -> core::CenteredBand<'_> {
        let Self { radius, discontinuity_penalty, .. } = *self;
        core::CenteredBand { centers: self.centers.as_array(), radius, discontinuity_penalty }
    }
}

/// `facewarp.warping.kernels.FlowParams`.
#[derive(FromPyObject)]
struct FlowParams {
    method: String,
    threshold: Option<u64>,
    penalty: u64,
    discontinuity_penalty: u64,
    max_displacement: [f32; 2],
    iterations: usize,
}

impl FlowParams {
    fn resolve(&self) -> core::Result<core::FlowParams> {
        let Self { threshold, penalty, discontinuity_penalty, max_displacement, iterations, .. } = *self;
        let method = self.method.parse()?;
        Ok(core::FlowParams { method, threshold, penalty, discontinuity_penalty, max_displacement, iterations })
    }
}

/// `facewarp.warping.sift.Sift`.
#[derive(FromPyObject)]
struct Sift {
    cell: usize,
    step: usize,
    root: bool,
}

impl From<Sift> for core::Sift {
    fn from(Sift { cell, step, root }: Sift) -> Self {
        Self { cell, step, root }
    }
}

/// `facewarp.warping.kernels.KnnQuery`.
#[derive(FromPyObject)]
struct KnnQuery<'py> {
    views: Vec<PyReadonlyArray4<'py, u8>>,
    reverse: bool,
    candidates: Option<PyReadonlyArray2<'py, usize>>,
    k: usize,
    prune: bool,
}

/// (energy, mapping, lower bounds).
type AlignmentTuple<'py> = (f64, Bound<'py, PyArray3<i32>>, Vec<f64>);
/// (alignment, forward flow, backward flow).
type FlowTuple<'py> = (AlignmentTuple<'py>, Bound<'py, PyArray3<f32>>, Bound<'py, PyArray3<f32>>);
/// (energies, indices).
type NeighborsTuple<'py> = (Bound<'py, PyArray2<f64>>, Bound<'py, PyArray2<isize>>);

fn convert_alignment(py: Python, alignment: core::Alignment) -> AlignmentTuple {
    (alignment.energy, alignment.mapping.into_pyarray(py), alignment.lower_bounds)
}

#[pymodule]
mod _core {
    use super::*;

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("METHODS", core::Method::ALL.map(core::Method::name))?;
        module.add("DEFAULT_PENALTY", core::WarpParams::new(core::Method::Ctsdp).penalty)?;
        let instruction_sets = core::InstructionSet::detect_all();
        module.add("INSTRUCTION_SETS", Vec::from_iter(instruction_sets.into_iter().map(core::InstructionSet::name)))
    }

    /// Returns the number of cores that this process may use, given its affinity and its cgroup's quota.
    #[pyfunction]
    #[pyo3(name = "cores")]
    fn count_cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    #[pyfunction]
    fn compute_energies<'py>(
        py: Python<'py>,
        sources: PyReadonlyArray4<u8>,
        targets: PyReadonlyArray4<u8>,
        params: WarpParams,
        runtime: Runtime,
    ) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let (sources, targets) = (sources.as_array(), targets.as_array());
        let energies = runtime.run_detached(py, |runtime| {
            core::compute_energies(
                &DescriptorStack::new(sources)?,
                &DescriptorStack::new(targets)?,
                &params.resolve()?,
                runtime,
            )
        })?;
        Ok(energies.into_pyarray(py))
    }

    #[pyfunction]
    fn align_images<'py>(
        py: Python<'py>,
        source: PyReadonlyArray3<u8>,
        targets: PyReadonlyArray4<u8>,
        params: WarpParams,
        band: Option<CenteredBand>,
        runtime: Runtime,
    ) -> PyResult<Vec<AlignmentTuple<'py>>> {
        let (source, targets) = (source.as_array().insert_axis(Axis(0)), targets.as_array());
        let band = band.as_ref().map(CenteredBand::as_core);
        let alignments = runtime.run_detached(py, |runtime| {
            let (source, targets) = (DescriptorStack::new(source)?, DescriptorStack::new(targets)?);
            match band {
                Some(band) => core::align_in_band(&source, &targets, &band, &params.resolve()?, runtime),
                None => core::align_images(&source, &targets, &params.resolve()?, runtime),
            }
        })?;
        Ok(alignments.into_iter().map(|alignment| convert_alignment(py, alignment)).collect())
    }

    #[pyfunction]
    fn align_cost_volume<'py>(
        py: Python<'py>,
        costs: PyReadonlyArray4<u16>,
        params: WarpParams,
        band: CenteredBand,
        runtime: Runtime,
    ) -> PyResult<AlignmentTuple<'py>> {
        let (costs, band) = (costs.as_array(), band.as_core());
        let alignment =
            runtime.run_detached(py, |runtime| core::align_cost_volume(costs, &band, &params.resolve()?, runtime))?;
        Ok(convert_alignment(py, alignment))
    }

    /// Returns (threshold, penalty, iterations).
    #[pyfunction]
    fn get_flow_defaults(distance_scale: u64) -> (Option<u64>, u64, usize) {
        let params = core::FlowParams::new(core::Method::Ctsdp, distance_scale);
        (params.threshold, params.penalty, params.iterations)
    }

    #[pyfunction]
    fn compute_flows<'py>(
        py: Python<'py>,
        source: PyReadonlyArray3<u8>,
        targets: PyReadonlyArray4<u8>,
        params: FlowParams,
        runtime: Runtime,
    ) -> PyResult<Vec<FlowTuple<'py>>> {
        let (source, targets) = (source.as_array().insert_axis(Axis(0)), targets.as_array());
        let flows = runtime.run_detached(py, |runtime| {
            core::compute_flows(
                &DescriptorStack::new(source)?,
                &DescriptorStack::new(targets)?,
                &params.resolve()?,
                runtime,
            )
        })?;
        let convert_flow = |core::Flow { forward, backward, alignment }| {
            (convert_alignment(py, alignment), forward.into_pyarray(py), backward.into_pyarray(py))
        };
        Ok(flows.into_iter().map(convert_flow).collect())
    }

    #[pyfunction]
    fn compute_local_distances<'py>(
        py: Python<'py>,
        source: PyReadonlyArray3<u8>,
        target: PyReadonlyArray3<u8>,
        mapping: PyReadonlyArray3<i32>,
        params: WarpParams,
    ) -> PyResult<Bound<'py, PyArray2<u32>>> {
        let (source, target) = (source.as_array().insert_axis(Axis(0)), target.as_array().insert_axis(Axis(0)));
        let mapping = mapping.as_array();
        let distances = py.detach(|| {
            core::compute_local_distances(
                &DescriptorStack::new(source)?,
                &DescriptorStack::new(target)?,
                mapping,
                &params.resolve()?,
            )
        });
        Ok(distances.map_err(convert_error)?.into_pyarray(py))
    }

    #[pyfunction]
    fn find_neighbors<'py>(
        py: Python<'py>,
        probes: PyReadonlyArray4<u8>,
        query: KnnQuery,
        params: WarpParams,
        runtime: Runtime,
    ) -> PyResult<NeighborsTuple<'py>> {
        let KnnQuery { views, reverse, candidates, k, prune } = query;
        let probes = probes.as_array();
        let views = Vec::from_iter(views.iter().map(|view| view.as_array()));
        let candidates = candidates.as_ref().map(|candidates| candidates.as_array());
        let neighbors = runtime.run_detached(py, |runtime| {
            let views = &views.into_iter().map(DescriptorStack::new).collect::<core::Result<Vec<_>>>()?;
            let candidates = candidates.as_ref().map(|candidates| candidates.view());
            core::KnnSearch { params: params.resolve()?, views, reverse, candidates, k, prune }
                .find_neighbors(&DescriptorStack::new(probes)?, runtime)
        })?;
        Ok((neighbors.energies.into_pyarray(py), neighbors.indices.mapv(usize::cast_signed).into_pyarray(py)))
    }

    #[pyfunction]
    #[pyo3(name = "products")]
    fn compute_dot_products<'py>(
        py: Python<'py>,
        probes: PyReadonlyArray2<i16>,
        references: PyReadonlyArray2<i16>,
        runtime: Runtime,
    ) -> PyResult<Bound<'py, PyArray2<i32>>> {
        let (probes, references) = (probes.as_array(), references.as_array());
        let products = runtime
            .run_detached(py, |runtime| core::compute_dot_products(probes, references, runtime.instruction_set))?;
        Ok(products.into_pyarray(py))
    }

    #[pyfunction]
    fn compute_sift_bins<'py>(
        py: Python<'py>,
        images: PyReadonlyArray3<f32>,
        sift: Sift,
        runtime: Runtime,
    ) -> PyResult<Bound<'py, PyArray4<f32>>> {
        let images = images.as_array();
        Ok(runtime.run_detached(py, |runtime| core::Sift::from(sift).compute_bins(images, runtime))?.into_pyarray(py))
    }

    #[pyfunction]
    fn compute_sift_descriptors<'py>(
        py: Python<'py>,
        images: PyReadonlyArray3<f32>,
        sift: Sift,
        mean: PyReadonlyArray1<f32>,
        matrix: PyReadonlyArray2<f32>,
        runtime: Runtime,
    ) -> PyResult<Bound<'py, PyArray4<u8>>> {
        let (images, mean, matrix) = (images.as_array(), mean.as_array(), matrix.as_array());
        let descriptors = runtime.run_detached(py, |runtime| {
            core::Sift::from(sift).compute_descriptors(images, &core::Projection::new(mean, matrix)?, runtime)
        })?;
        Ok(descriptors.into_pyarray(py))
    }
}
