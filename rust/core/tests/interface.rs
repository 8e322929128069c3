//! Planes of several vectors on every instruction set, threads, and errors.

use std::assert_matches;

use facewarp_core::ndarray::{Array1, Array2, Array3, Array4, array, s};
use facewarp_core::{
    CenteredBand, DescriptorStack, Error, FlowParams, InstructionSet, KnnSearch, Method, Projection, Runtime,
    SIFT_BINS, Sift, WarpParams, align_images, align_in_band, compute_dot_products, compute_energies, compute_flows,
};

const TREE_AND_GRAPH_METHODS: [Method; 4] = [Method::Tsdp, Method::Ctsdp, Method::Trws, Method::Ctrws];

fn generate_images(shape: (usize, usize, usize, usize), max_value: u8) -> Array4<u8> {
    let mut rng = fastrand::Rng::with_seed(shape.0 as u64);
    Array4::from_shape_simple_fn(shape, || rng.u8(..=max_value))
}

fn wrap(images: &Array4<u8>) -> DescriptorStack<'_> {
    DescriptorStack::new(images.view()).unwrap()
}

/// Returns one runtime for each instruction set, with different thread counts.
fn list_runtimes() -> impl Iterator<Item = Runtime<'static>> {
    let create = |(instruction_set, thread_count)| Runtime { instruction_set, thread_count, ..Runtime::default() };
    InstructionSet::detect_all().into_iter().zip(2..).map(create)
}

#[test]
fn batched_energies_equal_single_alignments() {
    let (source, targets) = (generate_images((1, 5, 37, 30), 15), generate_images((5, 9, 35, 30), 15));
    for method in Method::ALL {
        for (context, band) in [(1, None), (5, None), (1, Some([4, 2])), (3, Some([1, 1]))] {
            let params = WarpParams { context, band, iterations: 2, ..WarpParams::new(method) };
            let alignments = align_images(&wrap(&source), &wrap(&targets), &params, &Runtime::default()).unwrap();
            let expected = Array1::from_iter(alignments.iter().map(|alignment| alignment.energy));
            for runtime in list_runtimes() {
                let actual = compute_energies(&wrap(&source), &wrap(&targets), &params, &runtime).unwrap();
                assert_eq!(actual.row(0), expected, "{params:?} with {}", runtime.instruction_set.name());
            }
        }
    }
}

#[test]
fn align_images_locates_a_patch() {
    let target = generate_images((1, 20, 40, 8), 255);
    let source = DescriptorStack::new(target.slice(s![.., 3..9, 30..39, ..])).unwrap();
    let expected = Array3::from_shape_fn((6, 9, 2), |(y, x, axis)| [x + 30, y + 3][axis] as i32);
    for method in [Method::P2dw, Method::Fose, Method::Ctsdp, Method::Trws, Method::Ctrws] {
        let alignments = align_images(&source, &wrap(&target), &WarpParams::new(method), &Runtime::default()).unwrap();
        assert_eq!((alignments[0].energy, &alignments[0].mapping), (0.0, &expected));
    }
}

#[test]
fn align_in_band_locates_a_patch_from_noisy_centers() {
    let target = generate_images((1, 12, 70, 40), 255);
    let source = DescriptorStack::new(target.slice(s![.., 3..9, 30..67, ..])).unwrap();
    let expected = Array3::from_shape_fn((6, 37, 2), |(y, x, axis)| [x + 30, y + 3][axis] as i32);
    let mut rng = fastrand::Rng::with_seed(0);
    for radius in [[3, 2], [7, 1], [20, 3]] {
        let noise = radius.map(|radius: i32| -radius..=radius);
        let centers = Array3::from_shape_fn((6, 37, 2), |(.., axis)| [30, 3][axis] + rng.i32(noise[axis].clone()));
        let band = CenteredBand {
            centers: centers.view(),
            radius: radius.map(|radius| radius as usize),
            discontinuity_penalty: 90,
        };
        for (method, runtime) in
            list_runtimes().flat_map(|runtime| TREE_AND_GRAPH_METHODS.map(|method| (method, runtime)))
        {
            let alignments = align_in_band(&source, &wrap(&target), &band, &WarpParams::new(method), &runtime).unwrap();
            assert_eq!((alignments[0].energy, &alignments[0].mapping), (0.0, &expected), "{method:?}");
        }
    }
}

#[test]
fn compute_flows_recovers_a_translation_on_every_runtime() {
    let scene = generate_images((1, 139, 140, 8), 255);
    let source = DescriptorStack::new(scene.slice(s![.., 8.., ..128, ..])).unwrap();
    let target = DescriptorStack::new(scene.slice(s![.., ..131, 12.., ..])).unwrap();
    let params = FlowParams::new(Method::Ctsdp, 680);
    let expected = compute_flows(&source, &target, &params, &Runtime::default()).unwrap();
    for (field, translation) in
        [(&expected[0].forward, array![-12.0, 8.0]), (&expected[0].backward, array![12.0, -8.0])]
    {
        let errors = &field.slice(s![15..116, 15..113, ..]) - &translation;
        assert!(errors.iter().all(|error| error.abs() < 0.1));
    }
    for runtime in list_runtimes() {
        assert_eq!(compute_flows(&source, &target, &params, &runtime).unwrap(), expected);
    }
}

#[test]
fn sift_is_equivariant_to_translation_across_strips() {
    let mut rng = fastrand::Rng::with_seed(0);
    let image = Array3::from_shape_simple_fn((1, 90, 260), || rng.f32());
    let sift = Sift { cell: 2, step: 2, root: true };
    let expected = sift.compute_bins(image.slice(s![.., 40.., ..40]), &Runtime::default()).unwrap();
    for runtime in list_runtimes() {
        let actual = sift.compute_bins(image.view(), &runtime).unwrap();
        let errors = &actual.slice(s![.., 24.., ..16, ..]) - &expected.slice(s![.., 4.., ..16, ..]);
        assert!(errors.iter().all(|error| error.abs() < 1e-3));
    }
}

#[test]
fn compute_energies_stops_when_interrupted() {
    let images = generate_images((3000, 32, 32, 1), 255);
    let runtime = Runtime { thread_count: 2, is_interrupted: &|| true, ..Runtime::default() };
    let result = compute_energies(&wrap(&images), &wrap(&images), &WarpParams::new(Method::Ctsdp), &runtime);
    assert_matches!(result, Err(Error::Interrupted));
}

#[test]
fn invalid_parameters_have_distinct_errors() {
    let (small, wide) = (generate_images((1, 3, 4, 8), 255), generate_images((1, 3, 40, 8), 255));
    let defaults = WarpParams::new(Method::Ctsdp);
    let get_error =
        |target, params| compute_energies(&wrap(&small), &wrap(target), &params, &Runtime::default()).unwrap_err();
    assert_matches!("dtw".parse::<Method>(), Err(Error::UnknownMethod { .. }));
    assert_matches!(InstructionSet::from_name("mmx"), Err(Error::UnsupportedInstructionSet { .. }));
    assert_matches!(
        get_error(&small, WarpParams { context: 2, ..defaults }),
        Error::InvalidParameter { name: "context", .. }
    );
    assert_matches!(
        get_error(&small, WarpParams { penalty: 1 << 40, ..defaults }),
        Error::LimitExceeded { name: "penalty", .. }
    );
    assert_matches!(get_error(&wide, WarpParams { band: Some([1, 1]), ..defaults }), Error::InfeasibleBand { .. });
    let centers = Array3::zeros((3, 4, 2));
    let band = CenteredBand { centers: centers.view(), radius: [9000, 9000], discontinuity_penalty: 9 };
    let get_error = |method| {
        align_in_band(&wrap(&small), &wrap(&small), &band, &WarpParams::new(method), &Runtime::default()).unwrap_err()
    };
    assert_matches!(get_error(Method::Zow), Error::UnsupportedMethod(Method::Zow));
    assert_matches!(get_error(Method::Tsdp), Error::MemoryLimitExceeded { .. });
}

#[test]
fn invalid_arrays_have_distinct_errors() {
    let (images, gray, runtime) =
        (generate_images((2, 3, 4, 8), 255), generate_images((1, 3, 4, 1), 255), Runtime::default());
    let params = WarpParams::new(Method::Ctsdp);
    assert_matches!(DescriptorStack::new(Array4::zeros((1, 0, 4, 8)).view()).err(), Some(Error::EmptyArray { .. }));
    assert_matches!(
        compute_energies(&wrap(&images), &wrap(&gray), &params, &runtime),
        Err(Error::ChannelMismatch { .. })
    );
    assert_matches!(align_images(&wrap(&images), &wrap(&images), &params, &runtime), Err(Error::ShapeMismatch { .. }));
    let products = compute_dot_products(array![[1]].view(), array![[1, 2]].view(), runtime.instruction_set);
    assert_matches!(products, Err(Error::ShapeMismatch { .. }));
    let projection =
        Projection::new(Array1::from_elem(SIFT_BINS, f32::NAN).view(), Array2::ones((SIFT_BINS, 4)).view());
    assert_matches!(projection.err(), Some(Error::NonFiniteValue { .. }));
    let search = |candidates: Array2<usize>| {
        KnnSearch {
            params,
            views: &[wrap(&images)],
            reverse: false,
            candidates: Some(candidates.view()),
            k: 2,
            prune: true,
        }
        .find_neighbors(&wrap(&images), &runtime)
    };
    assert_matches!(search(array![[0, 1], [0, 2]]), Err(Error::CandidateOutOfRange { candidate: 2, limit: 2 }));
    assert_matches!(search(array![[0, 1], [1, 1]]), Err(Error::TooFewCandidates { k: 2, actual: 1 }));
}
