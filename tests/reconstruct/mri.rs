//! Tests of estimated coil maps, FFT conventions, BART's files and non-Cartesian trajectories.

use std::f32::consts::{PI, TAU};

use num_complex::Complex32;
use pgdl::reconstruct::Trajectory;

use super::*;

const SIZE: usize = 64;

/// Builds a phantom with an empty border, as in a scan whose field of view holds the object.
fn build_head_phantom(size: usize) -> Image {
    map_voxels(&build_phantom(Grid::plane(size, size)), |[x, y, _], value| {
        let radius = (x as f32 / size as f32 - 0.5).hypot(y as f32 / size as f32 - 0.5);
        (0.3 + value) * ((0.4 - radius) * size as f32).clamp(0.0, 1.0)
    })
}

/// Multiplies `image` by the root sum of squares of `maps`, the shading that estimated maps leave.
fn apply_coil_shading(image: &Image, maps: &[Complex32]) -> Image {
    map_voxels(image, |position, value| {
        let sensitivities =
            maps[image.grid().linear_index(position)..].iter().step_by(image.samples().len());
        value * sensitivities.map(Complex32::norm_sqr).sum::<f32>().sqrt()
    })
}

fn replace_samples(array: &ComplexImage, samples: &[Complex32]) -> ComplexImage {
    ComplexImage::from_samples(array.real().header().clone(), samples).unwrap()
}

#[test]
fn estimated_maps_are_nearly_as_good_as_true_maps_and_need_a_calibration_region() {
    let truth = build_head_phantom(SIZE);
    for coil_count in [4, 16] {
        let acquisition = MriAcquisition { acceleration: 1.5, coil_count, sigma: 0.02, seed: 1 };
        let (kspace, maps) = simulate_kspace(&truth, acquisition).unwrap();
        let samples: Vec<_> = maps.as_ref().unwrap().iter_samples().collect();
        let with_maps = solve_on_cpu(Problem::mri(&kspace, maps.as_ref()), Network).image;
        let without_maps = solve_on_cpu(Problem::mri(&kspace, None), Network).image;
        let expected = apply_coil_shading(&truth, &samples);
        let [known_error, estimated_error] =
            [&apply_coil_shading(&with_maps, &samples), &without_maps]
                .map(|image| compute_rms_error(image.samples(), expected.samples()));
        assert!(
            estimated_error < 1.15 * known_error,
            "{coil_count} coils: {estimated_error}, against {known_error}"
        );
    }
    let (kspace, _) = simulate_kspace(
        &truth,
        MriAcquisition { acceleration: 16.0, coil_count: 4, sigma: 0.02, seed: 1 },
    )
    .unwrap();
    let result = Problem::mri(&kspace, None).unwrap().solve(
        &Device::cpu(),
        &ReconstructOptions::default(),
        |_| (),
    );
    assert_matches!(
        unwrap_reconstruct_error(result),
        ReconstructError::MissingCalibrationRegion { .. }
    );
}

#[test]
fn missing_shifts_are_recognized() {
    for size in [48, 49] {
        let acquisition = MriAcquisition { acceleration: 1.0, coil_count: 1, sigma: 0.01, seed: 1 };
        let (kspace, _) = simulate_kspace(&build_head_phantom(size), acquisition).unwrap();
        let (centered, grid): (Vec<_>, _) =
            (kspace.iter_samples().collect(), Grid::plane(size, size));
        let expected = solve_on_cpu(Problem::mri(&kspace, None), Direct).image;
        // Whether the origin is at index 0: of k-space, and of the image along x and y.
        for [is_kspace_wrapped, is_x_wrapped, is_y_wrapped] in
            [[true, false, false], [false, true, true], [true, true, true], [false, false, true]]
        {
            let get_sample = |position: [usize; 3]| {
                let [x, y] = [0, 1].map(|axis| {
                    (position[axis] + usize::from(is_kspace_wrapped) * (size / 2)) % size
                });
                let frequency = f32::from(is_x_wrapped) * (x as f32 - (size / 2) as f32)
                    + f32::from(is_y_wrapped) * (y as f32 - (size / 2) as f32);
                centered[y * size + x]
                    * Complex32::cis(-TAU * frequency * (size / 2) as f32 / size as f32)
            };
            let shifted = replace_samples(
                &kspace,
                &grid.iter_positions().map(get_sample).collect::<Vec<_>>(),
            );
            let actual = solve_on_cpu(Problem::mri(&shifted, None), Direct).image;
            assert!(
                compute_max_abs_error(actual.samples(), expected.samples()) < 1e-3,
                "size {size}"
            );
        }
    }
}

#[test]
fn separate_objects_are_not_shifted() {
    let truth = map_voxels(&build_head_phantom(SIZE), |[x, y, _], _| {
        (8.0 - (x.abs_diff(32) as f32 - 21.0).hypot(y as f32 - 32.0)).clamp(0.0, 1.0)
    });
    let acquisition = MriAcquisition { acceleration: 1.0, coil_count: 1, sigma: 0.01, seed: 1 };
    let (kspace, _) = simulate_kspace(&truth, acquisition).unwrap();
    let psnr = compute_psnr(&solve_on_cpu(Problem::mri(&kspace, None), Network), &truth);
    assert!(psnr > 40.0, "{psnr}");
}

#[test]
fn position_of_the_echo_does_not_change_the_magnitude() {
    let acquisition = MriAcquisition { acceleration: 1.5, coil_count: 4, sigma: 0.01, seed: 1 };
    let (kspace, _) = simulate_kspace(&build_head_phantom(SIZE), acquisition).unwrap();
    let mut samples: Vec<_> = kspace.iter_samples().collect();
    samples.chunks_mut(SIZE).for_each(|row| row.rotate_left(14));
    let [expected, actual] = [&kspace, &replace_samples(&kspace, &samples)]
        .map(|kspace| solve_on_cpu(Problem::mri(kspace, None), Network).image);
    assert_eq!(actual.samples(), expected.samples());
}

#[test]
fn spike_is_treated_as_unsampled() {
    let truth = build_head_phantom(SIZE);
    let acquisition = MriAcquisition { acceleration: 1.0, coil_count: 1, sigma: 0.01, seed: 1 };
    let (kspace, _) = simulate_kspace(&truth, acquisition).unwrap();
    let mut samples: Vec<_> = kspace.iter_samples().collect();
    samples[10 * SIZE + 50] = Complex32::new(30.0, 0.0);
    let [clean_psnr, psnr] = [&kspace, &replace_samples(&kspace, &samples)]
        .map(|kspace| compute_psnr(&solve_on_cpu(Problem::mri(kspace, None), Network), &truth));
    assert!(psnr > clean_psnr - 0.5, "{psnr} dB, against {clean_psnr} dB");
}

/// Writes `samples` with BART's `dimensions` to `name.cfl` and `name.hdr`.
fn write_cfl(directory: &CliWorkingDirectory, name: &str, dimensions: &str, samples: &[Complex32]) {
    fs::write(
        directory.resolve_path(&format!("{name}.hdr")),
        format!("# Dimensions\r\n{dimensions} \r\n# Creator\r\n"),
    )
    .unwrap();
    fs::write(directory.resolve_path(&format!("{name}.cfl")), bytemuck::cast_slice(samples))
        .unwrap();
}

#[test]
fn cli_reconstructs_radial_coils_from_bart_files() {
    let (directory, size, spoke_count) = (CliWorkingDirectory::new(), 40, 30);
    let truth = build_head_phantom(size);
    let (_, maps) = simulate_kspace(
        &truth,
        MriAcquisition { acceleration: 1.0, coil_count: 4, sigma: 0.0, seed: 1 },
    )
    .unwrap();
    let maps: Vec<_> = maps.unwrap().iter_samples().collect();
    let locate_sample = |index: usize| {
        Complex32::from_polar(
            0.5 * (index % (2 * size)) as f32 - 20.0,
            PI * (index / (2 * size)) as f32 / spoke_count as f32,
        )
    };
    let positions: Vec<_> = (0..2 * size * spoke_count).map(locate_sample).collect();
    let compute_sample = |map: &[Complex32], position: Complex32| {
        let [xs, ys] = [position.re, position.im].map(|frequency| -> Vec<_> {
            (0..size)
                .map(|index| Complex32::cis(-TAU * frequency * (index as f32 / size as f32 - 0.5)))
                .collect()
        });
        let terms =
            truth.samples().iter().zip(map).enumerate().map(|(index, (value, sensitivity))| {
                sensitivity * value * xs[index % size] * ys[index / size]
            });
        terms.sum::<Complex32>() / size as f32
    };
    let kspace: Vec<_> = maps
        .chunks(size * size)
        .flat_map(|map| positions.iter().map(move |&position| compute_sample(map, position)))
        .collect();
    write_cfl(&directory, "kspace", "1 80 30 4 1", &kspace);
    write_cfl(
        &directory,
        "spokes",
        "3 80 30",
        &positions
            .iter()
            .flat_map(|position| [position.re, position.im, 0.0].map(Complex32::from))
            .collect::<Vec<_>>(),
    );
    write_cfl(&directory, "maps", "40 40 1 4", &maps);
    for (options, expected, max_error) in [
        (" --maps maps.cfl", truth.clone(), 0.02),
        ("", apply_coil_shading(&truth, &maps), 0.03),
        (" --maps maps.cfl --method direct", truth.clone(), 0.08),
    ] {
        directory.run_json_command(&format!(
            "reconstruct mri kspace.cfl --trajectory spokes.cfl{options} -o out.npy --force"
        ));
        let error = compute_rms_error(
            io::read(directory.resolve_path("out.npy")).unwrap().samples(),
            expected.samples(),
        );
        assert!(error < max_error, "{options}: {error}");
    }
    directory.run_json_command("reconstruct mri kspace.cfl --trajectory spokes.cfl --size 40x44 --method direct -o wide.npy");
    assert_eq!(io::read(directory.resolve_path("wide.npy")).unwrap().shape(), [40, 44]);
    directory.assert_command_fails(
        "reconstruct mri maps.cfl --trajectory spokes.cfl -o bad.npy",
        1,
        &["[80, 30]"],
    );
    write_cfl(&directory, "short", "40 40 1 5", &maps);
    directory.assert_command_fails(
        "reconstruct mri short.cfl -o bad.npy",
        1,
        &["short.cfl", "truncated"],
    );
}

#[test]
fn normalized_trajectory_needs_the_image_size() {
    let coordinates =
        Image::new(Grid::plane(2, 5), (0..10).map(|index| 0.05 * index as f32).collect()).unwrap();
    assert_matches!(
        unwrap_reconstruct_error(Trajectory::new(&coordinates, None)),
        ReconstructError::NormalizedTrajectory { .. }
    );
    assert!(Trajectory::new(&coordinates, Some(Grid::plane(32, 32))).is_ok());
    let wide = map_voxels(&coordinates, |_, value| 100.0 * value);
    assert_matches!(
        unwrap_reconstruct_error(Trajectory::new(&wide, Some(Grid::plane(32, 32)))),
        ReconstructError::TrajectoryExceedsGrid { .. }
    );
}
