//! The warping methods' parameters, and the validated problem that they define for given image sizes.

use std::{ops::Range, str::FromStr};

use crate::{
    DescriptorStack, Error, Result,
    error::{check_limit, check_parameter},
    image::{MAX_SIDE, Size, count_words},
    plane::Label,
};

const MAX_PENALTY: u64 = 1_000_000;
const MAX_DISCONTINUITY_PENALTY: u64 = 100 * MAX_PENALTY;

/// A warping algorithm. It is parsed from its lowercase [`name`](Self::name).
///
/// Under the monotonicity and continuity *constraints*, the displacements of neighboring pixels differ by at most 1 on
/// each axis.
///
/// ```
/// assert_eq!("ctsdp".parse(), Ok(facewarp_core::Method::Ctsdp));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// No warping.
    None,
    /// Zero-order warping: each pixel is matched independently, within the warp range.
    Zow,
    /// Pseudo two-dimensional warping: columns map to columns.
    P2dw,
    /// P2DW's first-order strip extension: a column's pixels deviate from it by at most the warp range.
    Fose,
    /// Tree-serial dynamic programming within the warp range.
    Tsdp,
    /// Tree-serial dynamic programming under the constraints.
    Ctsdp,
    /// Sequential tree-reweighted message passing.
    Trws,
    /// TRW-S under the constraints.
    Ctrws,
}

impl Method {
    /// Every method.
    pub const ALL: [Self; 8] =
        [Self::None, Self::Zow, Self::P2dw, Self::Fose, Self::Tsdp, Self::Ctsdp, Self::Trws, Self::Ctrws];

    /// Returns the variant's name in lowercase.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Zow => "zow",
            Self::P2dw => "p2dw",
            Self::Fose => "fose",
            Self::Tsdp => "tsdp",
            Self::Ctsdp => "ctsdp",
            Self::Trws => "trws",
            Self::Ctrws => "ctrws",
        }
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let method = Self::ALL.into_iter().find(|method| method.name() == name);
        method.ok_or_else(|| Error::UnknownMethod { name: name.into() })
    }
}

/// A method and its parameters. Costs are in units of L1 distance between descriptors.
///
/// ```
/// use facewarp_core::{Method, WarpParams};
///
/// let stereo = WarpParams { band: Some([32, 0]), ..WarpParams::new(Method::Ctsdp) };
/// assert_eq!(stereo.penalty, 10);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct WarpParams {
    /// The algorithm.
    pub method: Method,
    /// τ, at which each local distance is truncated. `None` disables occlusion handling.
    pub threshold: Option<u64>,
    /// λ, the cost per unit of difference between neighboring displacements; for ZOW, per unit of displacement.
    /// At most 1,000,000.
    pub penalty: u64,
    /// Δ, the maximum `[x, y]` displacement of ZOW and TSDP. Its x is the maximum deviation of FOSE.
    pub warp_range: [usize; 2],
    /// The maximum `[x, y]` displacement of the methods other than none, ZOW and TSDP. `None` is unlimited.
    pub band: Option<[usize; 2]>,
    /// The side of the square over which local distances are averaged: 1, 3 or 5.
    pub context: usize,
    /// The maximum number of iterations of TRW-S and CTRW-S.
    pub iterations: usize,
}

impl WarpParams {
    /// Returns a method's default parameters.
    pub fn new(method: Method) -> Self {
        let penalty = if method == Method::Zow { 0 } else { 10 };
        let warp_range = [if method == Method::Fose { 5 } else { 10 }; 2];
        Self { method, threshold: Some(178), penalty, warp_range, band: None, context: 1, iterations: 10 }
    }
}

/// Validated parameters for one source size and one target size. Costs are doubled, as everywhere in the kernels.
#[derive(Clone, Copy)]
pub(crate) struct Problem {
    pub method: Method,
    pub source: Size,
    pub target: Size,
    /// Words per descriptor.
    pub word_count: usize,
    /// The maximum local distance.
    pub threshold: u64,
    pub penalty: u64,
    /// The maximum `[x, y]` offset from a pixel's identity position, or from its center in a centered band.
    pub band: [usize; 2],
    /// For a band that is centered on a flow: the value at which the smoothness term is truncated.
    pub discontinuity_penalty: Option<u64>,
    /// FOSE's maximum deviation from the center of a strip.
    pub deviation: usize,
    /// The number of targets that share each vector.
    pub batch_size: usize,
    pub context_radius: usize,
    pub iterations: usize,
}

impl Problem {
    /// Creates a problem whose band is centered on the identity mapping.
    pub fn new(params: &WarpParams, sources: &DescriptorStack, targets: &DescriptorStack) -> Result<Self> {
        let problem = Self::from_descriptors(params, sources, targets)?;
        let is_constrained = matches!(params.method, Method::P2dw | Method::Fose | Method::Ctsdp | Method::Ctrws);
        if is_constrained && !(problem.x_axis().is_continuous() && problem.y_axis().is_continuous()) {
            let [source_size, target_size] = [sources.size, targets.size].map(|size| [size.width, size.height]);
            return Err(Error::InfeasibleBand { band: problem.band, source_size, target_size });
        }
        Ok(problem)
    }

    /// As `new`, without checking that the band is feasible.
    pub fn from_descriptors(params: &WarpParams, sources: &DescriptorStack, targets: &DescriptorStack) -> Result<Self> {
        let (source_channels, target_channels) = (sources.channel_count, targets.channel_count);
        if source_channels != target_channels {
            return Err(Error::ChannelMismatch { source_channels, target_channels });
        }
        let problem = Self::from_sizes(params, sources.size, targets.size, 255 * source_channels as u64)?;
        Ok(Self { word_count: count_words(source_channels), ..problem })
    }

    /// Creates a problem without descriptors, whose local distances are at most `max_distance` before truncation.
    pub fn from_sizes(params: &WarpParams, source: Size, target: Size, max_distance: u64) -> Result<Self> {
        let WarpParams { method, threshold, penalty, warp_range, band, context, iterations } = *params;
        check_parameter("context", context, matches!(context, 1 | 3 | 5), "1, 3 or 5")?;
        check_parameter("iterations", iterations, iterations > 0, "at least 1")?;
        check_limit("penalty", penalty, MAX_PENALTY)?;
        let longer_side = target.width.max(target.height);
        let band = match method {
            Method::None => [0; 2],
            Method::Zow | Method::Tsdp => warp_range,
            _ => band.unwrap_or([longer_side; 2]),
        };
        Ok(Self {
            method,
            source,
            target,
            word_count: 0,
            threshold: 2 * threshold.unwrap_or(u64::MAX).min(max_distance),
            penalty: 2 * penalty,
            band: band.map(|radius| radius.min(longer_side)),
            discontinuity_penalty: None,
            deviation: if method == Method::Fose { warp_range[0].min(longer_side) } else { 0 },
            batch_size: 1,
            context_radius: context / 2,
            iterations,
        })
    }

    /// Replaces the band by one of radius `band` around a flow.
    pub fn center_band(self, band: [usize; 2], discontinuity_penalty: u64) -> Result<Self> {
        if !matches!(self.method, Method::Tsdp | Method::Ctsdp | Method::Trws | Method::Ctrws) {
            return Err(Error::UnsupportedMethod(self.method));
        }
        let context = 2 * self.context_radius + 1;
        check_parameter("context", context, context == 1, "1 for a band that is centered on a flow")?;
        check_limit("band", band[0].max(band[1]) as u64, MAX_SIDE as u64)?;
        check_limit("discontinuity_penalty", discontinuity_penalty, MAX_DISCONTINUITY_PENALTY)?;
        Ok(Self { band, discontinuity_penalty: Some(2 * discontinuity_penalty), ..self })
    }

    pub fn is_centered(&self) -> bool {
        self.discontinuity_penalty.is_some()
    }

    pub fn transpose(self) -> Self {
        let [band_x, band_y] = self.band;
        Self { source: self.source.transpose(), target: self.target.transpose(), band: [band_y, band_x], ..self }
    }

    pub fn x_axis(&self) -> Axis {
        Axis {
            source_length: self.source.width,
            target_length: self.target.width,
            band: self.band[0],
            context_radius: self.context_radius,
        }
    }

    pub fn y_axis(&self) -> Axis {
        self.transpose().x_axis()
    }

    /// Returns the label at the center of the band of source pixel (`i`, `j`). Ties are broken towards it.
    pub fn get_center_label(&self, i: usize, j: usize) -> Label {
        match self.is_centered() {
            true => (i + self.band[0], j + self.band[1]),
            false => (self.x_axis().get_identity(i), self.y_axis().get_identity(j)),
        }
    }
}

/// The relation between source and target positions along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub source_length: usize,
    pub target_length: usize,
    pub band: usize,
    context_radius: usize,
}

impl Axis {
    /// Returns the identity position: the target pixel that contains the scaled center of source pixel `position`.
    pub fn get_identity(&self, position: usize) -> usize {
        (2 * position + 1) * self.target_length / (2 * self.source_length)
    }

    /// Returns the target positions within `radius` of `center`.
    pub fn get_neighborhood(&self, center: usize, radius: usize) -> Range<usize> {
        center.saturating_sub(radius)..(center + radius + 1).min(self.target_length)
    }

    /// Returns the target positions in the band of source pixel `position`.
    pub fn get_window(&self, position: usize) -> Range<usize> {
        self.get_neighborhood(self.get_identity(position), self.band)
    }

    /// Returns the radius within which a pixel needs local distances. If the sizes differ, the contexts of its
    /// neighbors extend beyond its band.
    pub fn compute_plane_radius(&self) -> usize {
        let compute_drift =
            |position, step| self.get_identity(position).abs_diff(self.get_identity(position - step) + step);
        let drifts = (1..=self.context_radius)
            .flat_map(|step| (step..self.source_length).map(move |position| compute_drift(position, step)));
        self.band + drifts.max().unwrap_or(0)
    }

    /// Returns whether every label of a window has a label in both adjacent windows that satisfies the constraints.
    fn is_continuous(&self) -> bool {
        let mut pairs =
            (1..self.source_length).map(|position| (self.get_window(position - 1), self.get_window(position)));
        pairs.all(|(previous, next)| next.start <= previous.start + 2 && next.end <= previous.end + 2)
    }

    /// Returns whether `position` is inside the source and `label` is inside the target.
    pub fn contains_pair(&self, position: isize, label: isize) -> bool {
        (0..self.source_length.cast_signed()).contains(&position)
            && (0..self.target_length.cast_signed()).contains(&label)
    }

    /// Returns the number of pairs in the context of (`position`, `label`) that are inside both images.
    pub fn count_context_pairs(&self, position: isize, label: isize) -> usize {
        let radius = self.context_radius.cast_signed();
        (-radius..=radius).filter(|step| self.contains_pair(position + step, label + step)).count()
    }
}
