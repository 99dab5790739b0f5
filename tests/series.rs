//! Joint denoising of series.

use std::f32::consts::TAU;
use std::fs;

use pgdl::assess::{Report, estimate_uncertainty};
use pgdl::denoise::{DenoiseInput, DenoiseOptions, Denoised};
use pgdl::io::{self, ArrayInfo, Dtype, Output, Overwrite};
use pgdl::noise::NoiseDistribution;
use pgdl::{Denoiser, Device, Image};
use rand::{RngExt, SeedableRng};
use rand_distr::{Gamma, Poisson, StandardNormal};
use rand_pcg::Pcg64;

use crate::common::command::CliWorkingDirectory;
use crate::common::{compute_max_abs_error, compute_rms_error, open_gpu_device};

const SIZE: usize = 48;
const AREA: usize = SIZE * SIZE;

fn build_image(axes: &str, outer_shape: &[usize], samples: &[f32]) -> Image {
    let mut info = ArrayInfo::default();
    (info.shape, info.axes) = ([outer_shape, &[SIZE, SIZE]].concat(), Some(axes.parse().unwrap()));
    info.read_image(bytemuck::cast_slice(samples).to_vec(), Dtype::Float32, false).unwrap()
}

fn build_series(samples: &[f32]) -> Image {
    build_image("TYX", &[samples.len() / AREA], samples)
}

/// Evaluates `compute_value(x, y, frame_index)` for every sample.
fn render_frames(frame_count: usize, compute_value: impl Fn(f32, f32, usize) -> f32) -> Vec<f32> {
    let compute_sample =
        |i: usize| compute_value((i % SIZE) as f32, (i % AREA / SIZE) as f32, i / AREA);
    (0..frame_count * AREA).map(compute_sample).collect()
}

/// A texture between 0 and 1 that is too fine for a spatial denoiser to recover.
fn compute_texture(x: f32, y: f32) -> f32 {
    0.5 + 0.3 * (0.2 * x).sin() * (0.15 * y).cos() + 0.2 * (1.7 * x * y + 0.9 * x * x).sin()
}

fn apply_noise(clean: &[f32], mut sample_value: impl FnMut(f32, &mut Pcg64) -> f32) -> Vec<f32> {
    let mut rng = Pcg64::seed_from_u64(7);
    clean.iter().map(|&value| sample_value(value, &mut rng)).collect()
}

fn sample_normal(rng: &mut Pcg64) -> f32 {
    rng.sample(StandardNormal)
}

fn add_gaussian_noise(clean: &[f32], sigma: f32) -> Vec<f32> {
    apply_noise(clean, |value, rng| value + sigma * sample_normal(rng))
}

fn sample_photons(clean: &[f32]) -> Vec<f32> {
    apply_noise(clean, |rate, rng| rng.sample(Poisson::new(rate).unwrap()))
}

fn create_denoiser(options: DenoiseOptions) -> Denoiser {
    Denoiser::new(&Device::cpu(), options)
}

fn denoise_image(image: &Image) -> Denoised {
    create_denoiser(DenoiseOptions::default()).denoise(image).unwrap()
}

fn denoise_independently(image: &Image) -> Denoised {
    let options = DenoiseOptions { independent_frames: true, ..DenoiseOptions::default() };
    create_denoiser(options).denoise(image).unwrap()
}

fn compute_mean(values: impl Iterator<Item = f32>) -> f32 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, n), x| (sum + f64::from(x), n + 1.0));
    (sum / count) as f32
}

/// An exponential decay whose rate varies with y, beside a background without signal.
fn render_decay(frame_count: usize) -> Vec<f32> {
    render_frames(frame_count, |x, y, t| {
        let decay = (-(t as f32) / frame_count as f32 * (0.5 + y / 24.0)).exp();
        if x < 12.0 { 0.0 } else { (0.5 + compute_texture(x, y)) * decay }
    })
}

#[test]
fn joint_result_beats_independent_frames_from_two_frames_on() {
    for (frame_count, max_ratio) in [(2, 0.9), (5, 0.65), (12, 0.45)] {
        let clean = render_frames(frame_count, |x, y, _| compute_texture(x, y));
        let image = build_series(&add_gaussian_noise(&clean, 0.1));
        let (joint, independent) = (denoise_image(&image), denoise_independently(&image));
        assert_eq!((joint.joint_frame_count, independent.joint_frame_count), (frame_count, 0));
        let [joint_error, independent_error] =
            [&joint, &independent].map(|result| compute_rms_error(result.image.samples(), &clean));
        assert!(joint_error < max_ratio * independent_error, "{joint_error} for {frame_count}");
        assert!(
            joint.sigma.iter().all(|sigma| (sigma / 0.1 - 1.0).abs() < 0.06),
            "{:?}",
            joint.sigma
        );
    }
}

#[test]
fn frames_that_share_nothing_are_denoised_independently() {
    let discs = render_frames(6, |x, y, t| {
        let period = 9.0 + 3.0 * t as f32;
        f32::from((x % period - 0.5 * period).hypot(y % period - 0.5 * period) < 0.3 * period)
    });
    let noise = add_gaussian_noise(&[0.0; 6 * AREA], 0.02);
    let unequal_noise =
        noise.iter().enumerate().map(|(i, noise)| noise * (1 + 2 * (i / AREA)) as f32);
    let copies = add_gaussian_noise(&discs[..AREA], 0.1).repeat(4);
    for samples in [add_gaussian_noise(&discs, 0.1), unequal_noise.collect(), copies] {
        let image = build_series(&samples);
        assert_eq!(
            denoise_image(&image).image.samples(),
            denoise_independently(&image).image.samples()
        );
    }
}

#[test]
fn magnitude_bias_is_removed_with_one_noise_model() {
    let clean = render_decay(24);
    let noisy = apply_noise(&clean, |x, rng| {
        (x + 0.1 * sample_normal(rng)).hypot(0.1 * sample_normal(rng))
    });
    let denoised = denoise_image(&build_series(&noisy));
    assert!(denoised.noise.iter().all(|noise| noise.sigma == denoised.sigma[0]));
    assert_eq!(denoised.noise[0].distribution, NoiseDistribution::Rician);
    let measure_bias = |values: &[f32]| {
        let samples = values.iter().zip(&clean).filter(|(_, clean)| (0.1..0.2).contains(*clean));
        compute_mean(samples.map(|(value, clean)| value - clean))
    };
    assert!(measure_bias(denoised.image.samples()).abs() < 0.3 * measure_bias(&noisy));
}

#[test]
fn skewed_positive_noise_is_not_taken_for_a_magnitude() {
    let clean = render_frames(8, |x, y, _| 3.0 + 4.0 * compute_texture(x, y) * f32::from(x > 24.0));
    let photomultiplier =
        apply_noise(&clean, |rate, rng| rng.sample(Gamma::new(rate, 1.0).unwrap()));
    let speckle = apply_noise(&clean, |mean, rng| {
        0.798 * mean * sample_normal(rng).hypot(sample_normal(rng))
    });
    for noisy in [photomultiplier, speckle] {
        let denoised = denoise_image(&build_series(&noisy));
        let [mean, expected] =
            [denoised.image.samples(), &clean].map(|x| compute_mean(x.iter().copied()));
        assert!((mean / expected - 1.0).abs() < 0.03, "{mean} with {}", denoised.noise[0]);
    }
}

#[test]
fn unusually_noisy_frame_is_denoised_with_its_own_sigma() {
    let clean = render_frames(12, |x, y, _| 0.3 * (0.2 * x).sin() + f32::from(y > 20.0));
    let mut noisy = add_gaussian_noise(&clean, 0.1);
    noisy[..AREA]
        .iter_mut()
        .zip(&clean)
        .for_each(|(value, clean)| *value += 3.0 * (*value - clean));
    let denoised = denoise_image(&build_series(&noisy));
    assert_eq!(denoised.joint_frame_count, 12);
    assert!((denoised.sigma[0] / denoised.sigma[1] - 4.0).abs() < 0.5, "{:?}", denoised.sigma);
    assert!(compute_rms_error(&denoised.image.samples()[..AREA], &clean[..AREA]) < 0.08);
}

#[test]
fn small_structure_keeps_its_own_time_course() {
    let compute_effect = |x: f32, y: f32, t: usize| {
        let site_index = (x / 16.0).floor() + 3.0 * (y / 16.0).floor();
        0.15 * f32::from(x % 16.0 >= 13.0 && y % 16.0 >= 13.0)
            * (t as f32 * 0.26 * (1.0 + site_index)).sin()
    };
    let effect = render_frames(24, compute_effect);
    let clean = render_frames(24, |x, y, t| compute_texture(x, y) + compute_effect(x, y, t));
    let denoised = denoise_image(&build_series(&add_gaussian_noise(&clean, 0.1))).image;
    let loss =
        compute_mean((0..clean.len()).map(|i| (clean[i] - denoised.samples()[i]) * effect[i]));
    let lost_fraction = loss / compute_mean(effect.iter().map(|value| value * value));
    assert!(lost_fraction < 0.5, "{lost_fraction}");
}

#[test]
fn photon_counts_keep_their_mean_at_any_rate() {
    for (rate, bleaching_rate) in [(0.15, 0.0), (3.0, 0.0), (60.0, 0.1)] {
        let clean = render_frames(32, |x, y, t| {
            rate * (0.5 + compute_texture(x, y)) * (-bleaching_rate * t as f32).exp()
        });
        let noisy = sample_photons(&clean);
        let denoised = denoise_image(&build_series(&noisy));
        let ratio =
            compute_rms_error(denoised.image.samples(), &clean) / compute_rms_error(&noisy, &clean);
        assert!(ratio < 0.3, "error ratio {ratio} at rate {rate} with {}", denoised.noise[0]);
        let [mean, expected] =
            [denoised.image.samples(), &noisy].map(|x| compute_mean(x.iter().copied()));
        assert!((mean / expected - 1.0).abs() < 0.01, "{mean} for {expected}");
    }
}

#[test]
fn events_of_one_frame_survive_and_do_not_leak() {
    let is_flash = |x: f32, y: f32| (x - 20.0).hypot(y - 30.0) < 4.0;
    let clean = render_frames(40, |x, y, t| {
        let value = compute_texture(x, y) + 0.35 * f32::from(t == 9 && is_flash(x, y));
        match t {
            20 if y < 8.0 => 0.5 * value,
            30 => value + 0.015,
            _ => value,
        }
    });
    let mut noisy = add_gaussian_noise(&clean, 0.1);
    noisy[3 * AREA + 100] = 500.0;
    let denoised = denoise_image(&build_series(&noisy));
    assert_eq!(denoised.joint_frame_count, 40);
    let measure_bias = |frame_index: usize, is_inside: &dyn Fn(f32, f32) -> bool| {
        let indices = (0..AREA).filter(|i| is_inside((i % SIZE) as f32, (i / SIZE) as f32));
        let indices = indices.map(|index| index + frame_index * AREA);
        compute_mean(indices.map(|index| denoised.image.samples()[index] - clean[index]))
    };
    assert!(measure_bias(9, &is_flash).abs() < 0.15 * 0.35);
    // The mean of a frame's own noise over the flash has a standard deviation of 0.015.
    let leaks = (0..40).filter(|&t| t != 9).map(|t| measure_bias(t, &is_flash));
    assert!(leaks.clone().all(|leak| leak.abs() < 0.045) && compute_mean(leaks).abs() < 0.006);
    assert!(measure_bias(20, &|_, y| y < 8.0).abs() < 0.02);
    assert!(measure_bias(30, &|_, _| true).abs() < 0.005);
    assert!((denoised.image.samples()[3 * AREA + 100] - 500.0).abs() < 1.0);
}

#[test]
fn static_series_keeps_nominal_false_positive_rate() {
    let frame_count = 64;
    let clean = render_frames(frame_count, |x, y, _| compute_texture(x, y));
    let denoised = denoise_image(&build_series(&add_gaussian_noise(&clean, 0.05))).image;
    let is_significant = |(voxel, half_period): (usize, usize)| {
        let values: Vec<f32> = denoised.frames().map(|frame| frame[voxel]).collect();
        let mean = compute_mean(values.iter().copied());
        let signed =
            (0..frame_count).map(|t| (values[t] - mean) * [1.0, -1.0][t / half_period % 2]);
        let variance = compute_mean(values.iter().map(|value| (value - mean).powi(2)));
        // The two-sided 5% level of the correlation coefficient, for 62 degrees of freedom.
        compute_mean(signed).abs() > 0.246 * variance.sqrt()
    };
    let tests = (0..AREA).flat_map(|voxel| [2, 4, 8, 16].map(|half_period| (voxel, half_period)));
    let rate = compute_mean(tests.map(|test| f32::from(is_significant(test))));
    assert!((0.04..0.06).contains(&rate), "{rate}");
}

#[test]
fn channels_are_separate_series() {
    let channels =
        [render_decay(8), vec![0.3; 8 * AREA]].map(|clean| add_gaussian_noise(&clean, 0.1));
    let expected = channels.each_ref().map(|samples| denoise_image(&build_series(samples)).image);
    let interleave = |[first, second]: [&[f32]; 2]| -> Vec<f32> {
        first.chunks(AREA).zip(second.chunks(AREA)).flat_map(|(a, b)| [a, b].concat()).collect()
    };
    let [inputs, expected] =
        [channels.each_ref().map(Vec::as_slice), expected.each_ref().map(Image::samples)];
    // In memory, the first non-spatial axis of an array is the faster one.
    let interleaved = build_image("CTYX", &[2, 8], &inputs.concat());
    assert_eq!(interleaved.samples(), interleave(inputs));
    assert_eq!(denoise_image(&interleaved).image.samples(), interleave(expected));
    let consecutive = build_image("TCYX", &[8, 2], &interleave(inputs));
    assert_eq!(denoise_image(&consecutive).image.samples(), expected.concat());
    assert_eq!(denoise_image(&build_image("CYX", &[8], inputs[0])).joint_frame_count, 0);
}

#[test]
fn invalid_samples_are_copied_and_do_not_affect_others() {
    let clean = render_decay(16);
    let mut noisy = add_gaussian_noise(&clean, 0.1);
    noisy[2 * AREA..3 * AREA].fill(f32::NAN);
    noisy[5 * AREA..][..20 * SIZE].fill(0.0);
    noisy[7 * AREA + 500] = f32::INFINITY;
    let mask = build_image("YX", &[], &render_frames(1, |x, _, _| f32::from(x < 40.0)));
    let mut denoiser =
        create_denoiser(DenoiseOptions { mask: Some(mask), ..DenoiseOptions::default() });
    let denoised = denoiser.denoise(&build_series(&noisy)).unwrap();
    assert_eq!(denoised.joint_frame_count, 16);
    let mut squared_errors = Vec::new();
    for (index, &value) in denoised.image.samples().iter().enumerate() {
        if index % SIZE >= 40 || !noisy[index].is_normal() {
            assert_eq!(value.to_bits(), noisy[index].to_bits());
        } else {
            squared_errors.push((value - clean[index]).powi(2));
        }
    }
    assert!(compute_mean(squared_errors.into_iter()).sqrt() < 0.045);
}

#[test]
fn long_series_streams_in_windows_with_one_variance_model() {
    let image = build_series(&sample_photons(&render_frames(514, |x, y, _| {
        1.0 + 20.0 * compute_texture(x, y)
    })));
    let mut denoiser = create_denoiser(DenoiseOptions::default());
    let mut session = denoiser.start_session(image.header()).unwrap();
    let outputs: Vec<Vec<f32>> = (image.samples().chunks(200 * AREA))
        .map(|frames| denoiser.denoise_next_frames(&mut session, frames, |_| ()).unwrap())
        .collect();
    assert_eq!(outputs.iter().map(|output| output.len() / AREA).collect::<Vec<_>>(), [0, 257, 257]);
    assert!(denoiser.denoise_next_frames(&mut session, &outputs[1], |_| ()).is_err());
    let noise = session.into_noise();
    assert_eq!(noise[0].distribution, noise[513].distribution);
    let [first, second] =
        [0, 1].map(|index| build_series(&image.samples()[index * 257 * AREA..][..257 * AREA]));
    let model = denoiser.estimate_series_model(&first).unwrap();
    assert_eq!(denoiser.denoise_later_window(&second, &model).unwrap().samples(), outputs[2]);
}

#[test]
fn complex_input_has_no_magnitude_bias_whatever_the_phase_of_each_frame() {
    let clean = render_decay(12);
    let phases = render_frames(12, |x, y, t| 0.02 * t as f32 * x + 0.1 * y + (t * t) as f32);
    let noise = add_gaussian_noise(&vec![0.0; 2 * clean.len()], 0.1);
    let convert_sample = |index: usize| {
        let (sine, cosine) = phases[index].sin_cos();
        let (real, imaginary) =
            (clean[index] * cosine + noise[2 * index], clean[index] * sine + noise[2 * index + 1]);
        (real.hypot(imaginary), (imaginary.atan2(real) * 8192.0 / TAU).round())
    };
    let (magnitude, phase): (Vec<f32>, Vec<f32>) = (0..clean.len()).map(convert_sample).unzip();
    let input =
        DenoiseInput::from_magnitude_and_phase(&build_series(&magnitude), &build_series(&phase))
            .unwrap();
    let denoised =
        create_denoiser(DenoiseOptions::default()).denoise_input(&input, |_| ()).unwrap();
    assert_eq!(denoised.noise[0].distribution, NoiseDistribution::Gaussian);
    assert!(compute_rms_error(denoised.image.samples(), &clean) < 0.04);
    let background = denoised.image.samples().iter().step_by(SIZE).copied();
    assert!(compute_mean(background) < 0.03);

    let random_phase = apply_noise(&clean, |_, rng| rng.random_range(0.0..TAU));
    let [magnitude, phase] = [&magnitude, &random_phase].map(|samples| build_series(samples));
    let input = DenoiseInput::from_magnitude_and_phase(&magnitude, &phase).unwrap();
    let denoised =
        create_denoiser(DenoiseOptions::default()).denoise_input(&input, |_| ()).unwrap().image;
    let errors = denoised.samples().iter().zip(&clean).filter(|(_, clean)| **clean > 0.7);
    let bias = compute_mean(errors.map(|(value, clean)| value - clean));
    assert!(bias.abs() < 0.05, "{bias} with a random phase");
    let constant = build_series(&vec![0.0; clean.len()]);
    assert!(DenoiseInput::from_magnitude_and_phase(&magnitude, &constant).is_err());
    assert!(
        DenoiseInput::from_magnitude_and_phase(&build_series(&noise[..clean.len()]), &phase)
            .is_err()
    );
}

#[test]
fn noise_map_uncertainty_and_report_describe_joint_result() {
    let clean = render_decay(24);
    let sigmas = render_frames(24, |_, y, _| 0.05 + 0.002 * y);
    let noise = add_gaussian_noise(&vec![0.0; clean.len()], 1.0);
    let image = build_series(
        &(0..clean.len()).map(|i| clean[i] + sigmas[i] * noise[i]).collect::<Vec<_>>(),
    );
    let mut denoiser = create_denoiser(DenoiseOptions::default());
    let noise_map = denoiser.estimate_noise_map(&image).unwrap();
    assert!(compute_rms_error(noise_map.samples(), &sigmas) < 0.007);
    let denoised = denoiser.denoise(&image).unwrap().image;
    let options = DenoiseOptions { noise_map: Some(noise_map), ..DenoiseOptions::default() };
    let repeated = create_denoiser(options).denoise(&image).unwrap().image;
    assert!(compute_rms_error(repeated.samples(), denoised.samples()) < 1e-3);

    let errors = estimate_uncertainty(&denoiser, &image).unwrap();
    let is_covered =
        |i: usize| (denoised.samples()[i] - clean[i]).abs() < 1.645 * errors.samples()[i];
    let coverage = compute_mean((0..clean.len()).map(|index| f32::from(is_covered(index))));
    assert!((0.82..0.96).contains(&coverage), "{coverage}");
    let report = Report::new(&denoiser, &image).unwrap();
    assert!(
        report.temporal_snr.is_some_and(|snr| snr.frame_count == 24 && snr.denoised > snr.input)
    );
    assert!(
        ["Input tSNR", "Noise sigma", "over time"]
            .iter()
            .all(|text| report.to_html().contains(text))
    );
}

#[test]
fn gpu_result_matches_cpu() {
    let image = build_series(&add_gaussian_noise(&render_decay(6), 0.1));
    let options = DenoiseOptions {
        model: pgdl::ModelChoice::Paper,
        precision: Some(pgdl::Precision::F32),
        ..DenoiseOptions::default()
    };
    let [cpu, gpu] = [Device::cpu(), open_gpu_device()]
        .map(|device| pgdl::denoise(&device, &image, &options).unwrap());
    assert_eq!(gpu.joint_frame_count, 6);
    assert!(compute_rms_error(gpu.image.samples(), cpu.image.samples()) < 1e-3);
}

#[test]
fn command_matches_library_and_copies_sidecars_without_replacing_files() {
    let directory = CliWorkingDirectory::new();
    let image = build_series(&add_gaussian_noise(&render_decay(6), 0.1));
    io::write(
        &image,
        Output::new(directory.resolve_path("dwi.1.nii.gz"), Overwrite::Refuse).unwrap(),
    )
    .unwrap();
    for (name, contents) in
        [("dwi.1.bval", "0 1000\r\n"), ("dwi.1.json", "{}"), ("taken.bval", "other")]
    {
        fs::write(directory.resolve_path(name), contents).unwrap();
    }
    assert_eq!(directory.run_json_command("denoise dwi.1.nii.gz -o out.2.nii")["joint_frames"], 6);
    let written = io::read(directory.resolve_path("out.2.nii")).unwrap();
    assert_eq!(
        compute_max_abs_error(written.samples(), denoise_image(&image).image.samples()),
        0.0
    );
    assert_eq!(directory.read_file("out.2.bval"), b"0 1000\r\n");
    assert_eq!(directory.read_file("out.2.json"), b"{}");
    assert!(!directory.resolve_path("out.2.bvec").exists());

    directory.assert_command_fails(
        "denoise dwi.1.nii.gz -o taken.nii",
        1,
        &["taken.bval", "--force"],
    );
    assert_eq!(directory.read_file("taken.bval"), b"other");
    assert!(!directory.resolve_path("taken.nii").exists());
    let summary = directory
        .run_json_command("denoise dwi.1.nii.gz -o taken.nii --force --independent-frames");
    assert_eq!(
        (&summary["joint_frames"], directory.read_file("taken.bval")),
        (&0.into(), b"0 1000\r\n".to_vec())
    );

    fs::create_dir(directory.resolve_path("other")).unwrap();
    fs::copy(directory.resolve_path("out.2.nii"), directory.resolve_path("other/dwi.1.nii"))
        .unwrap();
    directory.assert_command_fails(
        "denoise dwi.1.nii.gz other/dwi.1.nii -o both/ --force",
        1,
        &["dwi.1.*"],
    );

    // A rerun of a batch completes a job that was killed before it copied its sidecars.
    directory.run_json_command("denoise dwi.1.nii.gz -o batch/");
    fs::remove_file(directory.resolve_path("batch/dwi.1.bval")).unwrap();
    assert_eq!(directory.run_json_command("denoise dwi.1.nii.gz -o batch/")["skipped"], true);
    assert_eq!(directory.read_file("batch/dwi.1.bval"), b"0 1000\r\n");
}
