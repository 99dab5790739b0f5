//! Tests of inpainting, deconvolution, MRI and CT reconstruction.

mod ct;
mod deblur;
mod mri;

use std::sync::Arc;
use std::{assert_matches, fs};

use crate::common::command::CliWorkingDirectory;
use crate::common::{
    FixtureArray, compute_max_abs_error, compute_rms_error, load_fixture, open_gpu_device,
    open_reference_device,
};
use pgdl::error::ReconstructError;
use pgdl::graph::{Graph, Shape, Tensor};
use pgdl::io::{self, ComplexImage, Output, Overwrite};
use pgdl::phantom::{Scenario, add_gaussian_noise, simulate};
use pgdl::reconstruct::ReconstructMethod::{Direct, Network};
use pgdl::reconstruct::{
    Angles, DataTerm, LinearOperator, MriAcquisition, Prior, Problem, Psf, ReconstructMethod,
    ReconstructOptions, Reconstruction, Scanner, convolve_with_psf, project, simulate_kspace,
    within_circle,
};
use pgdl::{Device, Error, Grid, Image, Result};

const PLANE_GRID: Grid = Grid::plane(75, 75);
const VOLUME_GRID: Grid = Grid::volume(32, 32, 24);

fn build_phantom(grid: Grid) -> Image {
    simulate(&Device::cpu(), &Scenario::Geometry.scene(grid, 1), grid, 0.0, 1).unwrap().clean
}

/// Builds a phantom that is 0 outside the inscribed circle, as CT requires.
fn build_circular_phantom(grid: Grid) -> Image {
    within_circle(&build_phantom(grid)).unwrap()
}

/// Applies `transform` to the position and the value of each voxel of `image`.
fn map_voxels(image: &Image, transform: impl Fn([usize; 3], f32) -> f32) -> Image {
    let voxels = image.grid().iter_positions().zip(image.samples());
    image
        .with_samples(voxels.map(|(position, &value)| transform(position, value)).collect())
        .unwrap()
}

fn solve_on_cpu(problem: Result<Problem>, method: ReconstructMethod) -> Reconstruction {
    let mut options = ReconstructOptions::default();
    options.method = method;
    problem.unwrap().solve(&Device::cpu(), &options, |_| ()).unwrap()
}

/// Computes the PSNR in dB for a data range of 1.
fn compute_psnr(reconstruction: &Reconstruction, truth: &Image) -> f64 {
    assert_eq!(reconstruction.image.grid(), truth.grid());
    -20.0 * compute_rms_error(reconstruction.image.samples(), truth.samples()).log10()
}

fn convert_to_image(array: &FixtureArray) -> Image {
    let get_size = |axis| array.shape.iter().rev().nth(axis).copied().unwrap_or(1);
    Image::new([0, 1, 2].map(get_size).into(), array.to_f32_vec()).unwrap()
}

#[track_caller]
fn unwrap_reconstruct_error<T>(result: Result<T>) -> ReconstructError {
    match result.err() {
        Some(Error::Reconstruct(error)) => error,
        other => panic!("expected a reconstruction error, got {other:?}"),
    }
}

#[test]
fn projection_matches_scikit_image() {
    let arrays = load_fixture("operators");
    let angles = Angles::List(arrays["angles"].values.clone());
    for device in [Device::cpu(), open_gpu_device(), open_reference_device()] {
        for case in ["odd", "even"] {
            let [image, expected] = ["image", "sinogram"]
                .map(|array_name| convert_to_image(&arrays[&format!("ct.{case}.{array_name}")]));
            let sinogram = project(&device, &image, &angles).unwrap();
            assert_eq!(sinogram.shape(), expected.shape());
            assert!(compute_max_abs_error(sinogram.samples(), expected.samples()) < 1e-4, "{case}");
        }
    }
}

#[test]
fn convolution_matches_scipy() {
    let arrays = load_fixture("operators");
    for case in ["plane", "volume"] {
        let [image, psf, expected] = ["image", "psf", "blurred"]
            .map(|array_name| convert_to_image(&arrays[&format!("blur.{case}.{array_name}")]));
        let (blurred, _) = convolve_with_psf(&image, &Psf::Sampled(psf.into())).unwrap();
        assert!(compute_max_abs_error(blurred.samples(), expected.samples()) < 1e-5, "{case}");
    }
}

#[test]
fn network_method_outperforms_direct_method_and_fits_the_measurements() {
    for truth in [PLANE_GRID, VOLUME_GRID].map(build_circular_phantom) {
        let assert_improvement =
            |task: &str, sigma: f64, solve_with: &dyn Fn(ReconstructMethod) -> Reconstruction| {
                let [direct, network] = [Direct, Network].map(solve_with);
                let direct_psnr = compute_psnr(&direct, &truth);
                let network_psnr = compute_psnr(&network, &truth);
                let (fit, grid) = (network.fit_statistics[0], truth.grid());
                let summary =
                    format!("{task}, {grid}: {direct_psnr} to {network_psnr} dB, {fit:?}");
                assert!(network_psnr > direct_psnr + 2.0 && !fit.is_poor(), "{summary}");
                assert!((0.7..1.4).contains(&(fit.sigma / sigma)), "{summary}");
            };
        let noisy = add_gaussian_noise(&truth, 0.03, 1).unwrap();
        let random_field = add_gaussian_noise(&map_voxels(&truth, |_, _| 0.0), 1.0, 2).unwrap();
        let is_missing =
            |position| random_field.samples()[truth.grid().linear_index(position)] > 0.0;
        let incomplete = map_voxels(
            &noisy,
            |position, value| if is_missing(position) { f32::NAN } else { value },
        );
        assert_improvement("inpaint", 0.03, &|method| {
            solve_on_cpu(Problem::inpaint(&incomplete, None), method)
        });

        let psf = Psf::Gaussian(vec![3.0]);
        let blurred =
            add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.01, 1).unwrap();
        assert_improvement("deblur", 0.01, &|method| {
            solve_on_cpu(Problem::deblur(&blurred, &psf), method)
        });

        for coil_count in [1, 4] {
            let acquisition =
                MriAcquisition { acceleration: 3.0, coil_count, sigma: 0.02, seed: 1 };
            let (kspace, maps) = simulate_kspace(&truth, acquisition).unwrap();
            assert_improvement("mri", 0.02, &|method| {
                solve_on_cpu(Problem::mri(&kspace, maps.as_ref()), method)
            });
        }

        let clean_sinogram = project(&Device::cpu(), &truth, &Angles::even(20)).unwrap();
        let sinogram = add_gaussian_noise(&clean_sinogram, 0.3, 1).unwrap();
        assert_improvement("ct", 0.3, &|method| {
            solve_on_cpu(Problem::ct(&sinogram, &Scanner::default()), method)
        });
    }
}

#[test]
fn complete_noise_free_measurements_recover_the_image() {
    for grid in [PLANE_GRID, VOLUME_GRID] {
        let (truth, circular_truth) = (build_phantom(grid), build_circular_phantom(grid));
        let acquisition = MriAcquisition { acceleration: 1.0, coil_count: 1, sigma: 0.0, seed: 1 };
        let (kspace, _) = simulate_kspace(&truth, acquisition).unwrap();
        let angles = Angles::even(2 * grid.width);
        let sinogram = project(&Device::cpu(), &circular_truth, &angles).unwrap();
        let psf = Psf::Gaussian(vec![1.5]);
        let (blurred, _) = convolve_with_psf(&truth, &psf).unwrap();
        let cases = [
            ("inpaint", Problem::inpaint(&truth, None), &truth, 100.0),
            ("mri", Problem::mri(&kspace, None), &truth, 55.0),
            ("deblur", Problem::deblur(&blurred, &psf), &truth, 50.0),
            ("ct", Problem::ct(&sinogram, &Scanner::default()), &circular_truth, 42.0),
        ];
        for (task, problem, expected, min_psnr) in cases {
            let psnr = compute_psnr(&solve_on_cpu(problem, Network), expected);
            assert!(psnr > min_psnr, "{task}, {grid}: {psnr}");
        }
    }
}

#[test]
fn inpainting_treats_mask_like_nan_and_is_scale_equivariant() {
    let truth = build_circular_phantom(VOLUME_GRID);
    let noisy = add_gaussian_noise(&truth, 0.03, 1).unwrap();
    let is_missing = |[_, _, z]: [usize; 3]| z % 5 == 2;
    let with_nan =
        map_voxels(&noisy, |position, value| if is_missing(position) { f32::NAN } else { value });
    let scaled_with_outliers =
        map_voxels(
            &noisy,
            |position, value| if is_missing(position) { 1e9 } else { value * 4096.0 },
        );
    let mask = map_voxels(&noisy, |position, _| is_missing(position).into());
    let nan_result = solve_on_cpu(Problem::inpaint(&with_nan, None), Network);
    let mask_result = solve_on_cpu(Problem::inpaint(&scaled_with_outliers, Some(&mask)), Network);
    let expected = map_voxels(&nan_result.image, |_, value| value * 4096.0);
    assert_eq!(mask_result.image.samples(), expected.samples());
    let psnr = compute_psnr(&nan_result, &truth);
    assert!(psnr > 30.0, "{psnr}");
}

#[test]
fn missing_slice_is_inpainted_from_its_neighbors_at_any_slice_thickness() {
    const SLICE_LENGTH: usize = 32 * 32;
    let grid = Grid::volume(32, 32, 32);
    let brain = simulate(&Device::cpu(), &Scenario::Brain.scene(grid, 1), grid, 0.02, 1).unwrap();
    for (depth, thickness) in [(6, 1.0), (12, 5.0), (12, 8.0)] {
        let [truth, noisy] = [&brain.clean, &brain.noisy].map(|image| {
            let mut info = io::ArrayInfo::default();
            (info.shape, info.spacing) = (vec![depth, 32, 32], Some(vec![thickness, 1.0, 1.0]));
            let samples = &image.samples()[12 * SLICE_LENGTH..][..depth * SLICE_LENGTH];
            info.read_image(bytemuck::cast_slice(samples).to_vec(), io::Dtype::Float32, false)
                .unwrap()
        });
        let incomplete =
            map_voxels(&noisy, |[_, _, z], value| if z == 3 { f32::NAN } else { value });
        let result = solve_on_cpu(Problem::inpaint(&incomplete, None), Network).image;
        let [actual, expected] =
            [&result, &truth].map(|image| &image.samples()[3 * SLICE_LENGTH..][..SLICE_LENGTH]);
        let error = compute_rms_error(actual, expected);
        assert!(error < 0.03, "{depth} slices of thickness {thickness}: {error}");
    }
}

#[test]
fn sinogram_layout_is_inferred_even_for_identical_slices() {
    let phantom = build_circular_phantom(Grid::plane(40, 40));
    let slice_sinogram = project(&Device::cpu(), &phantom, &Angles::even(30)).unwrap();
    // The axes are grid axes (x, y, z); the array's shape lists them in reverse order.
    for [detector_axis, angle_axis] in [[1, 0], [0, 1], [2, 1], [1, 2], [0, 2], [2, 0]] {
        let mut sizes = [5; 3];
        (sizes[detector_axis], sizes[angle_axis]) = (40, 30);
        let get_sample = |position: [usize; 3]| {
            slice_sinogram.samples()[30 * position[detector_axis] + position[angle_axis]]
        };
        let grid = Grid::from(sizes);
        let stack = Image::new(grid, grid.iter_positions().map(get_sample).collect()).unwrap();
        // Slices that lie between the other axes come first.
        let slice_axis = if detector_axis.min(angle_axis) == 0 { 2 } else { 0 };
        sizes = [0, 1, 2].map(|axis| if axis == slice_axis { 5 } else { 40 });
        for sinogram in [0.0, 0.1].map(|sigma| add_gaussian_noise(&stack, sigma, 1).unwrap()) {
            let reconstruction = solve_on_cpu(Problem::ct(&sinogram, &Scanner::default()), Direct);
            assert_eq!(reconstruction.image.grid(), sizes.into());
        }
    }
}

#[test]
fn gpu_reconstruction_matches_cpu() {
    let truth = build_circular_phantom(Grid::plane(40, 40));
    let sinogram = project(&open_gpu_device(), &truth, &Angles::even(15)).unwrap();
    let sinogram = add_gaussian_noise(&sinogram, 0.2, 1).unwrap();
    let problem = Problem::ct(&sinogram, &Scanner::default()).unwrap();
    let [cpu_image, gpu_image] = [Device::cpu(), open_gpu_device()].map(|device| {
        problem.solve(&device, &ReconstructOptions::default(), |_| ()).unwrap().image
    });
    assert!(compute_rms_error(cpu_image.samples(), gpu_image.samples()) < 2e-3);
}

#[test]
fn inpainting_keeps_measured_periodic_texture() {
    let truth = map_voxels(&build_phantom(Grid::plane(96, 96)), |[x, y, _], _| {
        0.5 + 0.2
            * (1.7 * x as f32 + 1.1 * y as f32).sin()
            * (0.6 * x as f32 - 2.2 * y as f32).sin()
    });
    let random_field = add_gaussian_noise(&map_voxels(&truth, |_, _| 0.0), 1.0, 2).unwrap();
    let is_missing = |position| random_field.samples()[truth.grid().linear_index(position)] > 0.4;
    let incomplete =
        map_voxels(&add_gaussian_noise(&truth, 0.02, 1).unwrap(), |position, value| {
            if is_missing(position) { f32::NAN } else { value }
        });
    let result = solve_on_cpu(Problem::inpaint(&incomplete, None), Network).image;
    let [before, after] = [&incomplete, &result].map(|image| {
        let measured = map_voxels(image, |position, value| {
            if is_missing(position) {
                truth.samples()[truth.grid().linear_index(position)]
            } else {
                value
            }
        });
        compute_rms_error(measured.samples(), truth.samples())
    });
    assert!(after < 1.1 * before, "{before} to {after}");
}

#[test]
fn strong_noise_is_removed_from_complete_measurements() {
    let truth = build_circular_phantom(PLANE_GRID);
    let (kspace, _) = simulate_kspace(
        &truth,
        MriAcquisition { acceleration: 1.0, coil_count: 1, sigma: 0.15, seed: 1 },
    )
    .unwrap();
    let sinogram =
        add_gaussian_noise(&project(&Device::cpu(), &truth, &Angles::even(100)).unwrap(), 1.5, 1)
            .unwrap();
    let [mri, ct] = [Problem::mri(&kspace, None), Problem::ct(&sinogram, &Scanner::default())]
        .map(|problem| compute_psnr(&solve_on_cpu(problem, Network), &truth));
    assert!(mri > 28.0 && ct > 28.0, "{mri}, {ct}");
}

/// Measures the means of 2x2 blocks.
struct Binning;

impl LinearOperator for Binning {
    fn image_shape(&self) -> Shape {
        Shape::new(1, Grid::plane(64, 64), 1)
    }

    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        graph.avg_pool(image, 2)
    }

    fn typical_eigenvalue(&self) -> f64 {
        0.25
    }
}

#[test]
fn custom_operator_is_inverted() {
    let truth = build_phantom(Binning.image_shape().grid);
    let binned = Image::new(
        Grid::plane(32, 32),
        Binning.apply_forward(&Device::cpu(), truth.samples()).unwrap(),
    )
    .unwrap();
    let data =
        DataTerm::new(add_gaussian_noise(&binned, 0.02, 1).unwrap().samples(), 0.02).unwrap();
    let [direct, network] = [Direct, Network].map(|method| {
        let problem = Problem::from_operator(Arc::new(Binning), data.clone(), Prior::default());
        compute_psnr(&solve_on_cpu(problem, method), &truth)
    });
    assert!(network > direct + 2.0, "{direct}, {network}");
    assert_matches!(
        unwrap_reconstruct_error(data.with_weights(&[1.0])),
        ReconstructError::InvalidWeights { .. }
    );
}

#[test]
fn wrong_angles_give_a_poor_fit() {
    let phantom = build_circular_phantom(PLANE_GRID);
    let sinogram = project(&Device::cpu(), &phantom, &Angles::even(120)).unwrap();
    let sinogram = add_gaussian_noise(&sinogram, 0.1, 1).unwrap();
    let mut scanner = Scanner::default();
    scanner.angles = Angles::Range(0.0, 360.0);
    assert!(solve_on_cpu(Problem::ct(&sinogram, &scanner), Network).fit_statistics[0].is_poor());
}

#[test]
fn inpaint_rejects_mask_of_wrong_shape_and_mask_of_all_voxels() {
    let [image, larger] = [24, 30].map(|size| build_circular_phantom(Grid::plane(size, size)));
    let error = Problem::inpaint(&image, Some(&larger)).err().expect("the shapes differ");
    assert!(error.to_string().contains("[30, 30]"), "{error}");
    let full_mask = map_voxels(&image, |_, _| 1.0);
    let result = Problem::inpaint(&image, Some(&full_mask))
        .and_then(|problem| problem.solve(&Device::cpu(), &ReconstructOptions::default(), |_| ()));
    assert_matches!(
        unwrap_reconstruct_error(result),
        ReconstructError::NoMeasuredVoxels { frame_index: 0 }
    );
}

#[test]
fn inpaint_rejects_inverted_mask() {
    let phantom = build_phantom(PLANE_GRID);
    let measured_mask = map_voxels(&phantom, |[x, ..], _| (x % 4 > 0).into());
    let image = map_voxels(&phantom, |[x, ..], value| value * f32::from(x % 4 > 0));
    assert_matches!(
        unwrap_reconstruct_error(Problem::inpaint(&image, Some(&measured_mask))),
        ReconstructError::InvertedMask { .. }
    );
}

#[test]
fn deblur_rejects_invalid_psf() {
    let image = build_circular_phantom(Grid::plane(24, 24));
    let get_error = |psf: Psf| unwrap_reconstruct_error(Problem::deblur(&image, &psf));
    assert_matches!(
        get_error(Psf::Sampled(map_voxels(&image, |_, _| 0.0).into())),
        ReconstructError::AllZeroArray { array_name: "PSF" }
    );
    assert_matches!(
        get_error(Psf::Sampled(build_circular_phantom(VOLUME_GRID).into())),
        ReconstructError::PsfAxisCountMismatch { .. }
    );
    assert_matches!(
        get_error(Psf::Gaussian(vec![1.0; 3])),
        ReconstructError::FwhmCountMismatch { fwhm_count: 3, axis_count: 2 }
    );
}

#[test]
fn mri_rejects_real_kspace_and_maps_of_wrong_shape() {
    let [image, larger] = [24, 30].map(|size| build_circular_phantom(Grid::plane(size, size)));
    let real_kspace = ComplexImage::new(image.clone(), &map_voxels(&image, |_, _| 0.0)).unwrap();
    assert_matches!(
        unwrap_reconstruct_error(Problem::mri(&real_kspace, None)),
        ReconstructError::RealValuedKspace
    );
    let [kspace, maps] =
        [&image, &larger].map(|part| ComplexImage::new(part.clone(), part).unwrap());
    assert_matches!(
        unwrap_reconstruct_error(Problem::mri(&kspace, Some(&maps))),
        ReconstructError::MapsShapeMismatch { .. }
    );
}

#[test]
fn ct_rejects_wrong_angle_count_and_angles_in_radians() {
    let image = build_circular_phantom(Grid::plane(24, 24));
    let sinogram = project(&Device::cpu(), &image, &Angles::even(6)).unwrap();
    let mut scanner = Scanner::default();
    scanner.angles = Angles::even(7);
    assert_matches!(
        unwrap_reconstruct_error(Problem::ct(&sinogram, &scanner)),
        ReconstructError::AngleCountMismatch { angle_count: 7, view_count: 6 }
    );
    scanner.angles = Angles::List(vec![0.0, 0.5, 1.0, 1.5, 2.0, 2.5]);
    assert_matches!(
        unwrap_reconstruct_error(Problem::ct(&sinogram, &scanner)),
        ReconstructError::AngleSpanTooSmall { span_degrees: 2.5 }
    );
}

#[test]
fn hot_voxel_is_preserved_and_does_not_affect_other_voxels() {
    let (truth, psf) = (build_phantom(Grid::plane(48, 48)), Psf::Gaussian(vec![3.5]));
    let insert_hot_voxel = |image: &Image| {
        map_voxels(image, |position, value| if position == [30, 9, 0] { 4095.0 } else { value })
    };
    let blurred = add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.02, 1).unwrap();
    let incomplete = map_voxels(
        &blurred,
        |[x, y, _], value| if (x + 2 * y) % 5 == 0 { f32::NAN } else { value },
    );
    for (image, is_deblurring) in [(blurred, true), (incomplete, false)] {
        let reconstruct_image = |image: &Image| {
            let problem = match is_deblurring {
                true => Problem::deblur(image, &psf),
                false => Problem::inpaint(image, None),
            };
            solve_on_cpu(problem, Network).image
        };
        let actual = reconstruct_image(&insert_hot_voxel(&image));
        let expected = insert_hot_voxel(&reconstruct_image(&image));
        let error = compute_rms_error(actual.samples(), expected.samples());
        assert!(error < 0.005, "{error}");
    }
}

#[test]
fn psf_background_is_subtracted_and_psf_tails_are_preserved() {
    let (truth, grid) = (build_phantom(Grid::plane(64, 64)), Grid::plane(21, 21));
    let zeros = Image::new(grid, vec![0.0; grid.voxel_count()]).unwrap();
    let compute_squared_radius =
        |[x, y, _]: [usize; 3]| (x.abs_diff(10).pow(2) + y.abs_diff(10).pow(2)) as f32;
    let blur_truth =
        |psf: &Image| convolve_with_psf(&truth, &Psf::Sampled(psf.clone().into())).unwrap();
    let bead =
        map_voxels(&zeros, |position, _| 2000.0 * (-compute_squared_radius(position) / 4.5).exp());
    let measured_bead =
        add_gaussian_noise(&map_voxels(&bead, |_, value| value + 100.0), 3.0, 1).unwrap();
    let [(actual, _), (expected, _)] = [&measured_bead, &bead].map(blur_truth);
    assert!(compute_rms_error(actual.samples(), expected.samples()) < 0.005);

    let radial_profiles: [fn(f32) -> f32; 3] = [
        |squared_radius| 1.0 / (4.0 + squared_radius),
        |squared_radius| (-squared_radius / 150.0).exp(),
        |_| 1.0,
    ];
    for evaluate_profile in radial_profiles {
        let psf =
            map_voxels(&zeros, |position, _| evaluate_profile(compute_squared_radius(position)));
        let sum: f32 = psf.samples().iter().sum();
        let expected_kernel = map_voxels(&psf, |_, weight| weight / sum);
        let (_, kernel) = blur_truth(&psf);
        assert!(compute_max_abs_error(kernel.samples(), expected_kernel.samples()) < 1e-6);
    }
}

#[test]
fn angle_parser_accepts_common_formats_and_rejects_invalid_text() {
    let texts = [
        "0,-22.5,90",
        "\u{feff}0\r\n-22.5\r\n90\r\n\r\n",
        "angle\n0\n-2.25e1\n90",
        "# degrees\n0 \u{2212}22.5\t90 # last",
        "[0. -22.5 90.]",
        "\"0°\"; \"-22.5°\"; \"90°\"",
    ];
    for text in texts {
        assert_eq!(Angles::parse(text).unwrap(), Angles::List(vec![0.0, -22.5, 90.0]), "{text}");
    }
    assert_eq!(Angles::parse("-90:90").unwrap(), Angles::Range(-90.0, 90.0));
    assert!(["", "0\nten", "0,nan"].iter().all(|text| Angles::parse(text).is_err()));
}

#[test]
fn cli_reconstructs_simulated_measurements() {
    let directory = CliWorkingDirectory::new();
    for (size, extension) in [("48x48", "npy"), ("24x24x20", "nii.gz")] {
        let cases = [
            ("--measure blur", format!("deblur sim/blurred.{extension} --psf sim/psf.{extension}")),
            ("--measure kspace --acceleration 2", "mri sim/kspace.npy".into()),
            ("--measure kspace --coils 4", "mri sim/kspace.npy --maps sim/maps.npy".into()),
            ("--measure sinogram", format!("ct sim/sinogram.{extension}")),
        ];
        for (measure_args, task_args) in cases {
            let phantom_args = format!("--scenario geometry --size {size} --sigma 0.01");
            directory.run_json_command(&format!(
                "simulate {phantom_args} {measure_args} -o sim --force"
            ));
            let output_args = format!("-o out.{extension} --report report.html --force");
            let summary =
                directory.run_json_command(&format!("reconstruct {task_args} {output_args}"));
            assert!(summary["frames"][0]["relative_misfit"].as_f64().unwrap() < 0.1, "{task_args}");
            let scores = directory.run_json_command(&format!(
                "metrics sim/clean.{extension} out.{extension} --range 1"
            ));
            assert!(scores["psnr"].as_f64().unwrap() > 24.0, "{task_args}, {size}: {scores}");
            let report = String::from_utf8(directory.read_file("report.html")).unwrap();
            assert!(report.contains("Residual"));
        }
    }
}

#[test]
fn cli_errors_name_the_file_and_the_cause() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.assert_command_fails(
        "reconstruct mri sim/noisy.npy -o out.npy",
        1,
        &["noisy.npy", "real"],
    );
    directory.assert_command_fails("reconstruct deblur sim/noisy.npy -o out.npy", 2, &["--psf"]);
    fs::write(directory.resolve_path("angles.txt"), "0\n10\nx\n").unwrap();
    let command_line = "reconstruct ct sim/noisy.npy --angles angles.txt -o out.npy";
    directory.assert_command_fails(command_line, 1, &["angles.txt", "line 3"]);
    let zeros = Image::new(Grid::plane(3, 3), vec![0.0; 9]).unwrap();
    io::write(&zeros, Output::new(directory.resolve_path("psf.npy"), Overwrite::Refuse).unwrap())
        .unwrap();
    directory.assert_command_fails(
        "reconstruct deblur sim/noisy.npy --psf psf.npy -o out.npy",
        1,
        &["all zeros"],
    );
    assert!(!directory.resolve_path("out.npy").exists());
}

#[test]
fn cli_info_reads_complex_kspace() {
    let directory = CliWorkingDirectory::new();
    directory.run_json_command("simulate --size 24x24 --measure kspace -o scan");
    assert_eq!(
        directory.run_json_command("info scan/kspace.npy")["shape"],
        serde_json::json!([24, 24])
    );
}
