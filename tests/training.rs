//! Tests training against PyTorch reference values, across devices, and across checkpoints.

use std::assert_matches;

use crate::common::{load_fixture, open_gpu_device, open_reference_device};
use pgdl::error::{ModelError, TrainError};
use pgdl::graph::{Graph, Shape};
use pgdl::io::{Output, Overwrite};
use pgdl::nn::Network;
use pgdl::train::{
    LossConfig, OptimizerMethod, OptimizerNodes, Recipe, Trainer, TrainingBatch, TrainingStep,
    UpdateRule,
};
use pgdl::{Device, Error, ErrorKind, Grid, Model, Precision};

fn create_tiny_recipe(step_count: u64) -> Recipe {
    let mut recipe = Recipe::built_in("quick2d").unwrap();
    recipe.network = Network::EncoderDecoder { dimensions: 2, width: 4 };
    (recipe.data.size, recipe.data.batch) = (Grid::plane(24, 16), 4);
    (recipe.optimiser.steps, recipe.optimiser.warmup, recipe.optimiser.learning_rate) =
        (step_count, 2, 5e-3);
    (recipe.validation.every, recipe.validation.batches) = (5, 1);
    recipe
}

/// Runs `trainer` until it is finished, and returns the loss of each step.
fn run_to_completion(trainer: &mut Trainer) -> Vec<f64> {
    let mut losses = Vec::new();
    while !trainer.is_finished() {
        trainer.step().unwrap();
        losses.push(trainer.read_loss().unwrap());
    }
    losses
}

#[test]
fn first_ten_losses_match_pytorch() {
    for (dimension_count, width, grid) in
        [(2, 4, Grid::plane(16, 12)), (3, 2, Grid::volume(12, 8, 4))]
    {
        let arrays = load_fixture(&format!("trajectory{dimension_count}d"));
        let network = Network::EncoderDecoder { dimensions: dimension_count, width };
        let model =
            Model::from_arrays(network.clone(), |name, _| Ok(arrays[name].to_f32_vec())).unwrap();
        let mut graph = Graph::default();
        let [noisy, clean, boundary_mask] = [(); 3].map(|()| graph.input(Shape::new(2, grid, 1)));
        let batch = &TrainingBatch::new(noisy, clean, boundary_mask);
        let training_step = TrainingStep::new(
            &mut graph,
            &network,
            LossConfig::default(),
            UpdateRule::default(),
            batch,
        );

        for device in [open_reference_device(), Device::cpu(), open_gpu_device()] {
            let mut program = device.compile(&graph, Precision::F32).unwrap();
            model.upload_weights(&mut program, &training_step.layers).unwrap();
            program.write(training_step.optimizer.learning_rate, &[1e-3]).unwrap();
            for (name, input) in [("input", noisy), ("target", clean), ("boundary", boundary_mask)]
            {
                program.write(input, &arrays[name].to_f32_vec()).unwrap();
            }
            assert_eq!(arrays["losses"].values.len(), 10);
            for (step, expected) in arrays["losses"].values.iter().enumerate() {
                program.run().unwrap();
                let loss = f64::from(program.read(training_step.loss).unwrap()[0]);
                let device_name = device.name();
                assert!(
                    (loss / expected - 1.0).abs() < 2e-5,
                    "{device_name}, step {step}: loss {loss}, expected {expected}"
                );
            }
        }
    }
}

#[test]
fn gpu_and_cpu_loss_curves_match() {
    let [(cpu_losses, cpu_score), (gpu_losses, _)] =
        [Device::cpu(), open_gpu_device()].map(|device| {
            let mut trainer =
                Trainer::new(&device, create_tiny_recipe(60), Precision::F32).unwrap();
            (run_to_completion(&mut trainer), trainer.progress().best.unwrap())
        });
    assert!(cpu_score.gain_db > Some(1.0), "expected a PSNR gain above 1 dB: {cpu_score:?}");
    assert_eq!(cpu_losses.len(), 60);
    for (step, (cpu_loss, gpu_loss)) in cpu_losses.iter().zip(gpu_losses).enumerate() {
        assert!(
            (gpu_loss / cpu_loss - 1.0).abs() < 5e-3,
            "step {step}: loss {gpu_loss} on the GPU, {cpu_loss} on the CPU"
        );
    }
}

#[test]
fn muon_equalizes_update_magnitude_across_singular_directions() {
    let mut graph = Graph::default();
    let [weights, coefficients] = [(); 2].map(|()| graph.input(Shape::matrix(25, 3)));
    let loss = graph.sum(weights * coefficients, Shape::SCALAR);
    let optimizer = OptimizerNodes::new(
        &mut graph,
        loss,
        &[(weights, true)],
        UpdateRule { method: OptimizerMethod::Muon, ..UpdateRule::default() },
        1.0,
    );
    let mut gradient = vec![0.0; 75];
    (gradient[0], gradient[13], gradient[71]) = (100.0, -5.0, 1.0);
    for device in [open_reference_device(), Device::cpu(), open_gpu_device()] {
        let mut program = device.compile(&graph, Precision::F32).unwrap();
        program.write(coefficients, &gradient).unwrap();
        program.write(optimizer.learning_rate, &[1.0]).unwrap();
        program.run().unwrap();
        for (update, derivative) in program.read(weights).unwrap().into_iter().zip(&gradient) {
            let is_expected = if *derivative == 0.0 {
                update == 0.0
            } else {
                (0.65..1.25).contains(&(-update * derivative.signum()))
            };
            assert!(is_expected, "update {update} for gradient {derivative} on {}", device.name());
        }
    }
}

#[test]
fn resumed_run_matches_uninterrupted_run() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("checkpoint");
    let mut muon_recipe = create_tiny_recipe(16);
    (muon_recipe.optimiser.method, muon_recipe.data.images) = (OptimizerMethod::Muon, Some(3));
    (muon_recipe.data.degradation.missing_voxels, muon_recipe.loss.slope) = (0.3, 0.1);
    let cases = [
        (Device::cpu(), create_tiny_recipe(16)),
        (open_gpu_device(), create_tiny_recipe(16)),
        (Device::cpu(), muon_recipe),
    ];
    for (device, recipe) in cases {
        let create_trainer = || Trainer::new(&device, recipe.clone(), Precision::F32).unwrap();
        let (mut uninterrupted, mut interrupted) = (create_trainer(), create_trainer());
        let losses = run_to_completion(&mut uninterrupted);
        for _ in 0..7 {
            interrupted.step().unwrap();
        }
        interrupted.save_checkpoint(Output::new(&path, Overwrite::Replace).unwrap()).unwrap();

        let mut resumed =
            Trainer::from_checkpoint(&device, &path, None, None, Precision::F32).unwrap();
        assert_eq!(run_to_completion(&mut resumed), losses[7..]);
        assert_eq!(
            (resumed.best(), resumed.progress()),
            (uninterrupted.best(), uninterrupted.progress())
        );
        assert_eq!(&Model::load(&path).unwrap(), interrupted.best());
        let mismatch = Trainer::from_checkpoint(
            &device,
            &path,
            Some(&create_tiny_recipe(17)),
            None,
            Precision::F32,
        );
        assert_matches!(
            mismatch.err(),
            Some(Error::File { cause, .. })
                if matches!(*cause, Error::Train(TrainError::CheckpointRecipeMismatch))
        );
    }
}

#[test]
fn training_stops_when_validation_does_not_improve() {
    let mut recipe = create_tiny_recipe(1000);
    (recipe.optimiser.learning_rate, recipe.validation.patience) = (1e-30, 3);
    let mut trainer = Trainer::new(&Device::cpu(), recipe, Precision::F32).unwrap();
    assert_eq!(run_to_completion(&mut trainer).len(), 20);
    assert_eq!(trainer.progress().best.unwrap().step, 5);
}

#[test]
fn step_returns_error_on_divergence() {
    let mut recipe = create_tiny_recipe(200);
    recipe.optimiser.learning_rate = 100.0;
    let mut trainer = Trainer::new(&Device::cpu(), recipe, Precision::F32).unwrap();
    let error = (0..200).find_map(|_| trainer.step().err()).unwrap();
    assert_matches!(error, Error::Train(TrainError::Diverged { .. }));
    assert_eq!(error.kind(), ErrorKind::Diverged);
}

#[test]
fn built_in_models_store_built_in_recipes() {
    for (name, _) in Recipe::BUILT_IN {
        Recipe::built_in(name).unwrap().validate().unwrap();
    }
    let estimator = Model::get_noise_estimator();
    for (stored_recipe, name) in [
        (estimator.recipe().unwrap(), "noise2d"),
        (&estimator.earlier_recipes()[0], "noise-base2d"),
        (&Model::get_general_denoiser(2).earlier_recipes()[0], "general2d"),
        (&Model::get_segmenter(2).earlier_recipes()[0], "segment-base2d"),
        (&Model::get_segmenter(2).earlier_recipes()[1], "segment-flows2d"),
        (&Model::get_segmenter(3).earlier_recipes()[0], "segment-base3d"),
        (&Model::get_segmenter(3).earlier_recipes()[1], "segment-flows3d"),
        (&Model::get_segmenter(3).earlier_recipes()[2], "segment-cells3d"),
    ] {
        assert_eq!(Recipe::from_toml(stored_recipe).ok(), Recipe::built_in(name));
    }
    assert_eq!(
        Recipe::from_toml(Model::get_draft_denoiser().recipe().unwrap()).ok(),
        Recipe::built_in("draft2d")
    );
    for dimension_count in [2, 3] {
        for (name, model) in [
            (
                if dimension_count == 2 { "diverse" } else { "general" },
                Model::get_general_denoiser(dimension_count),
            ),
            ("paper", Model::paper(dimension_count)),
            ("segment", Model::get_segmenter(dimension_count)),
            ("background", Model::get_background_estimator(dimension_count)),
        ] {
            let stored_recipe: Recipe = toml::from_str(model.recipe().unwrap()).unwrap();
            assert_eq!(Some(stored_recipe), Recipe::built_in(&format!("{name}{dimension_count}d")));
        }
        let mut graph = Graph::default();
        let network = Model::paper(dimension_count).network();
        let input = graph.input(Shape::new(1, network.min_input_grid(), 1));
        assert_eq!(network.add_forward_pass(&mut graph, input).1.len(), 8);
    }
}

#[test]
fn model_file_round_trips_and_load_detects_corruption() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    let model = Model::new(Network::EncoderDecoder { dimensions: 3, width: 2 }, 5).unwrap();
    model.save(Output::new(&path, Overwrite::Refuse).unwrap()).unwrap();
    assert_eq!(Model::load(&path).unwrap(), model);

    let bytes = std::fs::read(&path).unwrap();
    let get_load_error = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        Model::load(&path).map(|loaded| assert_eq!(loaded, model)).err()
    };
    assert_matches!(
        get_load_error(&bytes[..bytes.len() - 1]),
        Some(Error::File { cause, .. })
            if matches!(*cause, Error::Model(ModelError::Deserialize(_)))
    );
    let version_offset = bytes.windows(9).position(|window| window == br#"format\":"#).unwrap() + 9;
    let mut future_format = bytes.clone();
    future_format[version_offset] = b'7';
    assert_matches!(
        get_load_error(&future_format),
        Some(Error::File { cause, .. })
            if matches!(*cause, Error::Model(ModelError::UnsupportedFormat { version: 7, .. }))
    );
    for index in (0..bytes.len()).step_by(11) {
        let mut corrupted = bytes.clone();
        corrupted[index] ^= 4;
        assert!(
            get_load_error(&corrupted)
                .is_none_or(|error| error.to_string().contains("model.safetensors"))
        );
    }
}
