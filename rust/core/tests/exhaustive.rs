//! Each method against exhaustive search over all labelings of tiny grids, on every supported instruction set.

use facewarp_core::ndarray::{Array3, Array4, s};
use facewarp_core::{
    Alignment, CenteredBand, DescriptorStack, InstructionSet, Method, Runtime, WarpParams, align_cost_volume,
    align_images, align_in_band, compute_energies, compute_local_distances,
};
use fastrand::Rng;

type Point = [i64; 2];

const INFEASIBLE: i64 = 1 << 40;
const CASE_COUNT: u64 = 24;

/// A random problem, with its energy written directly from the definition.
struct Case {
    source: Array4<u8>,
    target: Array4<u8>,
    params: WarpParams,
    /// The centers and the discontinuity penalty of a centered band.
    centered: Option<(Array3<i32>, u64)>,
}

impl Case {
    fn generate(seed: u64, method: Method, is_centered: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (height, width) = rng.choice([(2, 2), (2, 2), (1, 4), (4, 1), (1, 1)]).unwrap();
        let channel_count = rng.choice([1, 8, 30, 70]).unwrap();
        let max_value = rng.choice([3, 15, 255]).unwrap();
        let target_shape = (1, rng.usize(1..=3.min(2 * height)), rng.usize(1..=3.min(2 * width)), channel_count);
        let mut generate_image = |shape| Array4::from_shape_simple_fn(shape, || rng.u8(..=max_value));
        let (source, target) = (generate_image((1, height, width, channel_count)), generate_image(target_shape));
        let radius = rng.choice([[1, 1], [2, 0], [0, 3], [0, 0]]).unwrap();
        let params = WarpParams {
            threshold: rng.choice([None, Some(30), Some(178), Some(2000)]).unwrap(),
            penalty: rng.choice([0, 3, 10, 40_000]).unwrap(),
            warp_range: radius,
            band: (is_centered || rng.bool()).then_some(radius),
            context: if is_centered { 1 } else { rng.choice([1, 3, 5]).unwrap() },
            ..WarpParams::new(method)
        };
        let centers = Array3::from_shape_simple_fn((height, width, 2), || rng.i32(-3..=3));
        let centered = is_centered.then(|| (centers, rng.choice([0, 25, 400, 100_000]).unwrap()));
        Self { source, target, params, centered }
    }

    fn list_pixels(&self) -> Vec<Point> {
        list_points([0, 0], get_size(&self.source).map(|side| side - 1))
    }

    fn get_identity(&self, pixel: Point) -> Point {
        [0, 1].map(|axis| (2 * pixel[axis] + 1) * get_size(&self.target)[axis] / (2 * get_size(&self.source)[axis]))
    }

    fn list_labels(&self, pixel: Point) -> Vec<Point> {
        let radius = match self.params.method {
            Method::None => [0, 0],
            Method::Zow | Method::Tsdp => self.params.warp_range,
            _ => self.params.band.unwrap_or([9, 9]),
        };
        let center = match &self.centered {
            Some((centers, _)) => {
                [0, 1].map(|axis| pixel[axis] + i64::from(centers[[pixel[1] as usize, pixel[0] as usize, axis]]))
            }
            None => self.get_identity(pixel),
        };
        let [first, last] = [-1, 1].map(|sign| [0, 1].map(|axis| center[axis] + sign * radius[axis] as i64));
        let mut labels = list_points(first, last);
        labels.retain(|&label| self.centered.is_some() || contains(&self.target, label));
        labels
    }

    fn compute_distance(&self, pixel: Point, label: Point) -> i64 {
        let max_distance = self.params.threshold.unwrap_or(u64::MAX).min(255 * self.source.dim().3 as u64) as i64;
        if !contains(&self.target, label) {
            return max_distance;
        }
        let radius = self.params.context as i64 / 2;
        let (mut sum, mut count) = (0, 0);
        for offset in list_points([-radius; 2], [radius; 2]) {
            let [a, b] = [pixel, label].map(|point| [point[0] + offset[0], point[1] + offset[1]]);
            if contains(&self.source, a) && contains(&self.target, b) {
                let pairs = self.source.slice(s![0, a[1] as usize, a[0] as usize, ..]).into_iter();
                let pairs = pairs.zip(self.target.slice(s![0, b[1] as usize, b[0] as usize, ..]));
                sum += pairs.map(|(&a, &b)| i64::from(a.abs_diff(b))).sum::<i64>().min(max_distance);
                count += 1;
            }
        }
        (2 * sum + count) / (2 * count)
    }

    /// Returns the sum of the smoothness terms over the edges with the rigid `step` whose first pixel passes `filter`.
    fn sum_edges(&self, labels: &[Point], step: Point, filter: impl Fn(Point) -> bool) -> i64 {
        let is_constrained = !matches!(self.params.method, Method::Tsdp | Method::Trws);
        let max_cost = self.centered.as_ref().map_or(INFEASIBLE, |centered| centered.1 as i64);
        let [width, height] = get_size(&self.source);
        let mut total = 0;
        for (index, &from) in labels.iter().enumerate() {
            let [x, y] = [index as i64 % width, index as i64 / width];
            if x + step[0] < width && y + step[1] < height && filter([x, y]) {
                let to = labels[index + (step[0] + step[1] * width) as usize];
                let [dx, dy] = [0, 1].map(|axis| (to[axis] - from[axis] - step[axis]).abs());
                let is_violated = is_constrained && dx.max(dy) > 1;
                total += if is_violated { max_cost } else { max_cost.min(self.params.penalty as i64 * (dx + dy)) };
            }
        }
        total
    }

    /// Returns the minimum, over all labelings, of the data term plus `compute_smoothness`.
    fn minimize(&self, compute_smoothness: impl Fn(&[Point]) -> i64) -> i64 {
        let get_options = |pixel| {
            Vec::from_iter(
                self.list_labels(pixel).into_iter().map(|label| (label, self.compute_distance(pixel, label))),
            )
        };
        let options: Vec<_> = self.list_pixels().into_iter().map(get_options).collect();
        let mut labels = vec![[0; 2]; options.len()];
        let compute_energy = |mut code: usize| {
            let mut data_term = 0;
            for (label, options) in labels.iter_mut().zip(&options) {
                let distance;
                (*label, distance) = options[code % options.len()];
                data_term += distance;
                code /= options.len();
            }
            data_term + compute_smoothness(&labels)
        };
        (0..options.iter().map(Vec::len).product()).map(compute_energy).min().unwrap()
    }

    fn compute_grid_smoothness(&self, labels: &[Point]) -> i64 {
        self.sum_edges(labels, [1, 0], |_| true) + self.sum_edges(labels, [0, 1], |_| true)
    }

    /// Returns the cost of the best chain of strip centers for `labels`, plus the vertical edges.
    fn compute_strip_smoothness(&self, labels: &[Point]) -> i64 {
        let deviation = if self.params.method == Method::Fose { self.params.warp_range[0] as i64 } else { 0 };
        let ([width, height], target_width) = (get_size(&self.source), get_size(&self.target)[0]);
        let compute_cost = |code: i64| {
            let get_center = |x: i64| code / target_width.pow(x as u32) % target_width;
            let mut deviations =
                labels.iter().zip(0..).map(|(label, index)| (label[0] - get_center(index % width)).abs());
            let deformations = (1..width).map(|x| (get_center(x) - get_center(x - 1) - 1).abs());
            match deviations.all(|value| value <= deviation) && deformations.clone().all(|value| value <= 1) {
                true => height * self.params.penalty as i64 * deformations.sum::<i64>(),
                false => INFEASIBLE,
            }
        };
        (0..target_width.pow(width as u32)).map(compute_cost).min().unwrap() + self.sum_edges(labels, [0, 1], |_| true)
    }

    fn compute_tree_energy(&self) -> f64 {
        let width = get_size(&self.source)[0];
        let minimize_tree = |stem| {
            self.minimize(|labels| {
                self.sum_edges(labels, [1, 0], |_| true) + self.sum_edges(labels, [0, 1], |[x, _]| x == stem)
            })
        };
        (0..width).map(minimize_tree).sum::<i64>() as f64 / width as f64
    }

    fn get_band(&self) -> Option<CenteredBand<'_>> {
        let (centers, discontinuity_penalty) = self.centered.as_ref()?;
        Some(CenteredBand {
            centers: centers.view(),
            radius: self.params.warp_range,
            discontinuity_penalty: *discontinuity_penalty,
        })
    }

    /// Returns the alignment, after checking that every instruction set gives the same one.
    fn solve(&self) -> Alignment {
        let [source, target] = [&self.source, &self.target].map(|image| DescriptorStack::new(image.view()).unwrap());
        let solve = |instruction_set| {
            let runtime = &Runtime { instruction_set, ..Runtime::default() };
            if let Some(band) = self.get_band() {
                return align_in_band(&source, &target, &band, &self.params, runtime).unwrap().remove(0);
            }
            let alignment = align_images(&source, &target, &self.params, runtime).unwrap().remove(0);
            assert_eq!(compute_energies(&source, &target, &self.params, runtime).unwrap()[[0, 0]], alignment.energy);
            alignment
        };
        let mut alignments: Vec<_> = InstructionSet::detect_all().into_iter().map(solve).collect();
        alignments.dedup();
        assert_eq!(alignments.len(), 1, "{:?}", self.params);
        alignments.remove(0)
    }

    fn sum_distances(&self, labels: &[Point]) -> i64 {
        self.list_pixels().into_iter().zip(labels).map(|(pixel, &label)| self.compute_distance(pixel, label)).sum()
    }
}

fn get_size(image: &Array4<u8>) -> Point {
    [image.dim().2 as i64, image.dim().1 as i64]
}

fn contains(image: &Array4<u8>, point: Point) -> bool {
    (0..2).all(|axis| (0..get_size(image)[axis]).contains(&point[axis]))
}

/// Returns the points of an inclusive rectangle in row-major order.
fn list_points(first: Point, last: Point) -> Vec<Point> {
    (first[1]..=last[1]).flat_map(|y| (first[0]..=last[0]).map(move |x| [x, y])).collect()
}

fn list_mapping(alignment: &Alignment) -> Vec<Point> {
    alignment.mapping.rows().into_iter().map(|label| [label[0].into(), label[1].into()]).collect()
}

fn generate_cases(methods: [Method; 2], is_centered: bool) -> impl Iterator<Item = Case> {
    (0..CASE_COUNT).flat_map(move |seed| methods.map(|method| Case::generate(seed, method, is_centered)))
}

#[test]
fn zow_finds_the_minimum() {
    for case in generate_cases([Method::None, Method::Zow], false) {
        let sum_displacements = |labels: &[Point]| {
            let identities = case.list_pixels().into_iter().map(|pixel| case.get_identity(pixel));
            let distances = identities.zip(labels).map(|(a, b)| (a[0] - b[0]).abs() + (a[1] - b[1]).abs());
            case.params.penalty as i64 * distances.sum::<i64>()
        };
        let (alignment, expected) = (case.solve(), case.minimize(sum_displacements));
        let labels = list_mapping(&alignment);
        assert_eq!(alignment.energy, expected as f64, "{:?}", case.params);
        assert_eq!(case.sum_distances(&labels) + sum_displacements(&labels), expected);
    }
}

#[test]
fn strip_methods_find_the_minimum() {
    for case in generate_cases([Method::P2dw, Method::Fose], false) {
        let (alignment, expected) = (case.solve(), case.minimize(|labels| case.compute_strip_smoothness(labels)));
        let labels = list_mapping(&alignment);
        assert_eq!(alignment.energy, expected as f64, "{:?}", case.params);
        assert_eq!(case.sum_distances(&labels) + case.compute_strip_smoothness(&labels), expected);
    }
}

#[test]
fn tree_methods_find_the_mean_of_the_minima() {
    for case in
        [false, true].into_iter().flat_map(|is_centered| generate_cases([Method::Tsdp, Method::Ctsdp], is_centered))
    {
        assert_eq!(case.solve().energy, case.compute_tree_energy(), "{:?}", case.params);
    }
}

#[test]
fn trws_brackets_the_minimum() {
    for case in
        [false, true].into_iter().flat_map(|is_centered| generate_cases([Method::Trws, Method::Ctrws], is_centered))
    {
        let (alignment, minimum) = (case.solve(), case.minimize(|labels| case.compute_grid_smoothness(labels)));
        let labels = list_mapping(&alignment);
        assert_eq!(alignment.energy, (case.sum_distances(&labels) + case.compute_grid_smoothness(&labels)) as f64);
        assert!(alignment.lower_bounds.is_sorted(), "{:?}", case.params);
        assert!(
            (*alignment.lower_bounds.last().unwrap()..=alignment.energy).contains(&(minimum as f64)),
            "{:?}",
            case.params
        );
    }
}

#[test]
fn cost_volume_of_distances_gives_the_same_alignment() {
    for case in generate_cases([Method::Ctsdp, Method::Trws], true) {
        let band = case.get_band().unwrap();
        let get_costs = |pixel| case.list_labels(pixel).into_iter().map(move |label| (pixel, label));
        let costs = case
            .list_pixels()
            .into_iter()
            .flat_map(get_costs)
            .map(|(pixel, label)| case.compute_distance(pixel, label) as u16);
        let shape = (case.source.dim().1, case.source.dim().2, 2 * band.radius[1] + 1, 2 * band.radius[0] + 1);
        let costs = Array4::from_shape_vec(shape, costs.collect()).unwrap();
        assert_eq!(align_cost_volume(costs.view(), &band, &case.params, &Runtime::default()).unwrap(), case.solve());
    }
}

#[test]
fn local_distances_match_the_definition() {
    for case in
        [false, true].into_iter().flat_map(|is_centered| generate_cases([Method::Tsdp, Method::Trws], is_centered))
    {
        let alignment = case.solve();
        let [source, target] = [&case.source, &case.target].map(|image| DescriptorStack::new(image.view()).unwrap());
        let distances = compute_local_distances(&source, &target, alignment.mapping.view(), &case.params).unwrap();
        assert_eq!(i64::from(distances.sum()), case.sum_distances(&list_mapping(&alignment)));
    }
}
