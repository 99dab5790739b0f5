//! Tests of spot detection under non-Gaussian noise, in dense fields and at large widths.

use glam::DVec3;
use pgdl::analysis::{FrameDetections, InputKind, LocateOptions, locate};
use pgdl::{Device, Grid, Image};
use rand::{RngExt, SeedableRng};
use rand_distr::{Gamma, LogNormal, Poisson, StandardNormal};
use rand_pcg::Pcg64;

use super::{assert_gaussian_fit, build_image, evaluate_gaussian, generate_noise, locate_on_cpu};

const PLANE_GRID: Grid = Grid::plane(96, 96);

/// Samples a measurement, given the expected signal and the voxel's position.
type NoiseSampler = fn(f64, DVec3, &mut Pcg64) -> f64;

fn sample_normal(rng: &mut Pcg64) -> f64 {
    rng.sample(StandardNormal)
}

fn sample_photons(mean: f64, rng: &mut Pcg64) -> f64 {
    rng.sample(Poisson::new(mean).unwrap())
}

/// Samples one position in each tile of `pitch` voxels, within `jitter` of its center.
fn sample_lattice(pitch: usize, jitter: f64) -> Vec<DVec3> {
    let mut rng = Pcg64::seed_from_u64(1);
    let tiles = Grid::plane(PLANE_GRID.width / pitch, PLANE_GRID.height / pitch).iter_positions();
    let mut sample_coordinate = |index: usize| {
        (index as f64 + 0.5) * pitch as f64 - 0.5 + rng.random_range(-jitter..jitter)
    };
    tiles.map(|[x, y, _]| DVec3::new(sample_coordinate(x), sample_coordinate(y), 0.0)).collect()
}

/// Passes the sum of Gaussians of amplitude 1 and `width` at `centers` through `sample_value`.
fn simulate_spots(centers: &[DVec3], width: f64, seed: u64, sample_value: NoiseSampler) -> Image {
    let mut rng = Pcg64::seed_from_u64(seed);
    let samples = PLANE_GRID.iter_positions().map(|position| {
        let point = DVec3::from(position.map(|coordinate| coordinate as f64));
        let nearby =
            centers.iter().filter(|center| center.distance_squared(point) < 30.0 * width * width);
        sample_value(
            nearby.map(|&center| evaluate_gaussian(point, center, width)).sum(),
            point,
            &mut rng,
        ) as f32
    });
    Image::new(PLANE_GRID, samples.collect()).unwrap()
}

/// Asserts that `frame` has a positive detection within one voxel of each of `centers`, and no
/// other.
#[track_caller]
fn assert_spots_located(frame: &FrameDetections, centers: &[DVec3], case: &str) {
    let is_matched = |center: &&DVec3| {
        frame
            .detections
            .iter()
            .any(|spot| spot.amplitude > 0.0 && center.distance(spot.position.into()) < 1.0)
    };
    let matched_count = centers.iter().filter(is_matched).count();
    assert_eq!((frame.detections.len(), matched_count), (centers.len(), centers.len()), "{case}");
}

#[test]
fn each_spot_is_located_once_under_signal_dependent_noise() {
    let cases: [(&str, NoiseSampler); 5] = [
        ("shot noise", |signal, _, rng| sample_photons(5.0 + 4000.0 * signal, rng)),
        ("no background", |signal, _, rng| sample_photons(1e-9 + 80.0 * signal, rng)),
        ("clipped", |signal, _, rng| {
            (90.0 * signal - 7.0 + 4.0 * sample_normal(rng)).round().max(0.0)
        }),
        ("saturated", |signal, _, rng| {
            (10.0 + 500.0 * signal + 3.0 * sample_normal(rng)).round().min(255.0)
        }),
        ("wavy background", |signal, point, rng| {
            15.0 * signal
                + 20.0 * (point.x / 9.0).sin() * (point.y / 12.0).cos()
                + sample_normal(rng)
        }),
    ];
    let centers = sample_lattice(24, 4.0);
    for (case, sample_value) in cases {
        assert_spots_located(
            &locate_on_cpu(&simulate_spots(&centers, 1.8, 2, sample_value)),
            &centers,
            case,
        );
    }
}

#[test]
fn false_positive_rate_holds_for_non_gaussian_noise() {
    let cases: [(&str, NoiseSampler); 5] = [
        ("sparse photons", |signal, _, rng| sample_photons(0.05 + 10.0 * signal, rng)),
        ("photon ramp", |signal, point, rng| sample_photons(1.0 + point.x + 80.0 * signal, rng)),
        ("EMCCD", |signal, _, rng| {
            let electron_count = sample_photons(2.0 + 30.0 * signal, rng);
            rng.sample(Gamma::new(electron_count + 1e-6, 100.0).unwrap())
                + 10.0 * sample_normal(rng)
        }),
        ("sCMOS", |signal, _, rng| {
            let read_sigma = rng.sample(LogNormal::new(0.4, 0.7).unwrap());
            sample_photons(4.0 + 40.0 * signal, rng) + read_sigma * sample_normal(rng)
        }),
        ("Rayleigh", |signal, _, rng| {
            (8.0 * signal + sample_normal(rng)).hypot(sample_normal(rng))
        }),
    ];
    let centers = [DVec3::new(40.3, 55.6, 0.0)];
    for (case, sample_value) in cases {
        let has_detection = |&seed: &u64| {
            !locate_on_cpu(&simulate_spots(&[], 2.0, seed, sample_value)).detections.is_empty()
        };
        assert!((0..10).filter(has_detection).count() <= 2, "{case}");
        let strongest =
            &locate_on_cpu(&simulate_spots(&centers, 2.0, 10, sample_value)).detections[0];
        assert!(centers[0].distance(strongest.position.into()) < 1.0, "{case}: {strongest:?}");
    }
}

#[test]
fn dense_field_is_not_mistaken_for_correlated_noise() {
    let centers = sample_lattice(6, 0.7);
    let frame = locate_on_cpu(&simulate_spots(&centers, 1.2, 3, |signal, _, rng| {
        50.0 + 40.0 * signal + sample_normal(rng)
    }));
    assert_spots_located(&frame, &centers, "dense field");
    assert!((frame.sigma - 1.0).abs() < 0.1 && frame.correlation == [0.0; 3], "{frame}");
}

#[test]
fn wide_blob_is_not_mistaken_for_background() {
    let (grid, center) = (Grid::plane(128, 120), DVec3::new(60.3, 63.6, 0.0));
    for width in [12.0, 30.0] {
        let image = build_image(grid, generate_noise(grid, 4, 0), |point| {
            50.0 + 10.0 * evaluate_gaussian(point, center, width)
        });
        let detections = locate_on_cpu(&image).detections;
        let [detection] = &detections[..] else {
            panic!("expected 1 detection, got {detections:?}")
        };
        assert_gaussian_fit(detection, center, 10.0, width);
    }
}

#[test]
fn unmeasurable_noise_is_an_error_unless_sigma_is_given() {
    let center = DVec3::new(40.3, 55.6, 0.0);
    let checkerboard = simulate_spots(&[center], 2.5, 5, |signal, point, rng| {
        if (point.x + point.y) % 2.0 == 0.0 {
            20.0 + 10.0 * signal + sample_normal(rng)
        } else {
            f64::NAN
        }
    });
    let mut options = LocateOptions::default();
    let error = locate(&Device::cpu(), &checkerboard, &options).unwrap_err();
    assert!(error.to_string().contains("cannot estimate the noise"), "{error}");
    options.sigma = Some(1.0);
    assert_spots_located(
        &locate(&Device::cpu(), &checkerboard, &options).unwrap()[0],
        &[center],
        "given sigma",
    );
    let error = locate(&Device::cpu(), &simulate_spots(&[], 1.0, 0, |_, _, _| f64::NAN), &options)
        .unwrap_err();
    assert!(error.to_string().contains("0 valid voxels"), "{error}");
}

#[test]
fn degenerate_grids_and_extreme_values_do_not_panic() {
    for grid in
        [[1, 1, 1], [200, 1, 1], [1, 1, 90], [2, 40, 2], [4, 4, 4], [1, 30, 30]].map(Grid::from)
    {
        for scale in [1e-30, 1.0, 1e36] {
            let noise = generate_noise(grid, 6, 0).into_iter().map(|value| scale * value).collect();
            let center = DVec3::from(grid.sizes().map(|size| (size / 2) as f64));
            let image = build_image(grid, noise, |point| {
                20.0 * scale * evaluate_gaussian(point, center, 1.5)
            });
            for kind in [InputKind::Image, InputKind::Map] {
                let mut options = LocateOptions::default();
                options.kind = kind;
                let frames = locate(&Device::cpu(), &image, &options).unwrap_or_default();
                assert!(
                    frames
                        .iter()
                        .flat_map(|frame| &frame.detections)
                        .all(|spot| spot.amplitude.is_finite())
                );
            }
        }
    }
}

#[test]
fn bright_spot_in_one_slice_of_a_thin_stack_is_reported() {
    for depth in [3, 5] {
        let (grid, center) =
            (Grid::volume(64, 64, depth), DVec3::new(20.3, 30.6, (depth / 2) as f64));
        let image = build_image(grid, generate_noise(grid, 1, 0), |point| {
            if point.z == center.z { 30.0 * evaluate_gaussian(point, center, 2.0) } else { 0.0 }
        });
        let detections = locate_on_cpu(&image).detections;
        assert_eq!(detections.len(), 1, "{detections:?}");
        assert!(DVec3::from(detections[0].position).distance(center) < 1.0, "{detections:?}");
    }
}

#[test]
fn spot_in_an_outer_slice_of_a_thin_stack_is_reported() {
    for (depth, slice_index) in [(2, 0), (2, 1), (3, 0), (5, 4)] {
        let (grid, center) =
            (Grid::volume(48, 48, depth), DVec3::new(20.3, 30.6, slice_index.into()));
        let image = build_image(grid, generate_noise(grid, 2, 0), |point| {
            if point.z == center.z { 10.0 * evaluate_gaussian(point, center, 2.0) } else { 0.0 }
        });
        assert_spots_located(&locate_on_cpu(&image), &[center], &format!("{grid}, {center}"));
    }
}

#[test]
fn faint_spot_is_located_beside_a_hot_plateau_or_a_saturated_spot() {
    let (faint_center, bright_center) = (DVec3::new(30.3, 55.6, 0.0), DVec3::new(75.2, 15.4, 0.0));
    let locate_with_signal = |compute_signal: &dyn Fn(DVec3) -> f64| {
        let image = build_image(PLANE_GRID, generate_noise(PLANE_GRID, 7, 0), |point| {
            100.0 + 10.0 * evaluate_gaussian(point, faint_center, 2.0) + compute_signal(point)
        });
        let samples = image.samples().iter().map(|value| value.clamp(-9999.0, 65535.0));
        locate_on_cpu(&Image::new(PLANE_GRID, samples.collect()).unwrap())
    };
    for (radius, offset) in [(1.5, 1e6), (6.0, 1e6), (2.5, -1e6)] {
        let frame =
            locate_with_signal(&|point| offset * f64::from(point.distance(bright_center) < radius));
        assert_spots_located(&frame, &[faint_center], &format!("radius {radius}"));
    }
    let frame = locate_with_signal(&|point| 1e5 * evaluate_gaussian(point, bright_center, 2.0));
    assert_spots_located(&frame, &[faint_center, bright_center], "saturated spot");
    assert!((frame.sigma - 1.0).abs() < 0.1, "{frame}");
}

#[test]
fn speckle_gives_few_false_positives() {
    for (grid, center) in [
        (PLANE_GRID, DVec3::new(40.3, 55.6, 0.0)),
        (Grid::volume(28, 28, 24), DVec3::new(12.3, 15.6, 11.2)),
    ] {
        let [real, imaginary] = [0, 1].map(|seed| generate_noise(grid, seed, 6));
        let intensities = real.iter().zip(imaginary).map(|(a, b)| a * a + b * b).collect();
        let image =
            build_image(grid, intensities, |point| 60.0 * evaluate_gaussian(point, center, 2.0));
        let detections = locate_on_cpu(&image).detections;
        assert!(center.distance(detections[0].position.into()) < 1.0, "{detections:?}");
        assert!(detections.len() <= 2, "{grid}: {detections:?}");
    }
}
