//! `cargo bench` times each method and dense SIFT on one core. It needs no data and no other program.

use divan::Bencher;
use facewarp_core::ndarray::{Array1, Array2, Array3, Array4, s};
use facewarp_core::{
    DescriptorStack, FlowParams, Method, Projection, Runtime, SIFT_BINS, Sift, WarpParams, align_images,
    compute_energies, compute_flows,
};

const PAIR_COUNT: usize = 8;

fn main() {
    divan::main();
}

fn generate_images(count: usize, height: usize, width: usize) -> Array4<u8> {
    let mut rng = fastrand::Rng::with_seed(count as u64);
    Array4::from_shape_simple_fn((count, height, width, 32), || rng.u8(120..136))
}

fn split_pair(images: &Array4<u8>) -> [DescriptorStack<'_>; 2] {
    [0, 1].map(|index| DescriptorStack::new(images.slice(s![index..=index, .., .., ..])).unwrap())
}

fn bench_energies(bencher: Bencher, side: usize, params: WarpParams) {
    let images = [1, PAIR_COUNT].map(|count| generate_images(count, side, side));
    let [probe, references] = images.each_ref().map(|images| DescriptorStack::new(images.view()).unwrap());
    bencher
        .counter(PAIR_COUNT)
        .bench_local(|| compute_energies(&probe, &references, &params, &Runtime::default()).unwrap());
}

#[divan::bench(consts = [8, 16, 32, 64], args = Method::ALL.map(Method::name), max_time = 1)]
fn method<const SIDE: usize>(bencher: Bencher, name: &str) {
    bench_energies(bencher, SIDE, WarpParams { iterations: 1, ..WarpParams::new(name.parse().unwrap()) });
}

#[divan::bench(args = ["p2dw", "fose", "ctsdp", "trws", "ctrws"], max_time = 1)]
fn method_in_a_band_of_7(bencher: Bencher, name: &str) {
    bench_energies(
        bencher,
        64,
        WarpParams { band: Some([7, 7]), iterations: 1, ..WarpParams::new(name.parse().unwrap()) },
    );
}

#[divan::bench(args = [3, 17], max_time = 1)]
fn tsdp_with_range(bencher: Bencher, warp_range: usize) {
    bench_energies(bencher, 64, WarpParams { warp_range: [warp_range; 2], ..WarpParams::new(Method::Tsdp) });
}

#[divan::bench(consts = [3, 5], args = [178, 500], max_time = 1)]
fn ctsdp_with_context<const SIDE: usize>(bencher: Bencher, threshold: u64) {
    bench_energies(
        bencher,
        64,
        WarpParams { context: SIDE, threshold: Some(threshold), ..WarpParams::new(Method::Ctsdp) },
    );
}

#[divan::bench(max_time = 1)]
fn tsdp_mapping_of_480_by_320(bencher: Bencher) {
    let images = generate_images(2, 320, 480);
    let [source, target] = split_pair(&images);
    let params = WarpParams { warp_range: [2, 2], ..WarpParams::new(Method::Tsdp) };
    bencher.bench_local(|| align_images(&source, &target, &params, &Runtime::default()).unwrap());
}

#[divan::bench(args = ["tsdp", "ctsdp", "trws", "ctrws"], max_time = 1)]
fn flow_of_480_by_320(bencher: Bencher, name: &str) {
    let images = generate_images(2, 320, 480);
    let [source, target] = split_pair(&images);
    let params = FlowParams::new(name.parse().unwrap(), 170);
    bencher.bench_local(|| compute_flows(&source, &target, &params, &Runtime::default()).unwrap());
}

#[divan::bench(args = [1, 2])]
fn sift(bencher: Bencher, step: usize) {
    let mut rng = fastrand::Rng::with_seed(0);
    let image = Array3::from_shape_simple_fn((1, 64, 64), || rng.f32());
    let matrix = Array2::from_shape_simple_fn((SIFT_BINS, 32), || rng.f32());
    let projection = Projection::new(Array1::zeros(SIFT_BINS).view(), matrix.view()).unwrap();
    let sift = Sift { cell: 2, step, root: true };
    bencher.bench_local(|| sift.compute_descriptors(image.view(), &projection, &Runtime::default()).unwrap());
}
