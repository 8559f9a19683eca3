"""The base class of teachers (large models whose predictions become labels), and the teacher for a user's model."""

from collections.abc import Sequence
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.graphs.importer import import_model
from acclimate.inference.predictor import Predictor
from acclimate.media.images import Image
from acclimate.tasks import classify
from acclimate.tasks.class_mapping import match_classes
from acclimate.training import model_files
from cloud_hub.settings import TeacherSettings
from schemas.outputs import Annotation, Classification, Output

DEFAULT_MIN_SCORE = 0.7
BOX_LIST_MIN_SCORE = 0.35  # YOLO scores are lower, because they also measure how well the box fits.
CUSTOM_MODEL_SUFFIXES = (".onnx", ".pt")


class Teacher:
    """`model_classes` are the teacher model's class names in index order. `classes` arguments are a group's."""

    def __init__(
        self, name: str, model_classes: Sequence[str], settings: TeacherSettings, min_score: float = DEFAULT_MIN_SCORE
    ) -> None:
        self._name = name
        self._model_classes = model_classes
        self._settings = settings
        self._min_score = min_score if settings.min_score is None else settings.min_score

    def list_known_classes(self, classes: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted({name for name in self._map_classes(classes) if name}))

    def label_image(self, image: Image, classes: Sequence[str], min_score: float | None = None) -> Annotation:
        output = self._predict_output(image, self._map_classes(classes), min_score or self._min_score)
        return Annotation(output=output, known=self.list_known_classes(classes), source=self._name[-200:])

    def _map_classes(self, classes: Sequence[str]) -> list[str | None]:
        """Return the matching name in `classes`, or None, for each of the model's classes."""
        named_classes = [name for name in self._model_classes if name != "N/A"]
        class_mapping = match_classes(named_classes, classes, self._settings.classes)
        return [class_mapping.get(name) for name in self._model_classes]

    def _predict_output(self, image: Image, mapped_classes: list[str | None], min_score: float) -> Output:
        raise NotImplementedError


class CustomTeacher(Teacher):
    def __init__(self, task: str, path: Path, settings: TeacherSettings) -> None:
        try:
            model_bytes, trainer = model_files.read_weights(path, None, settings.reading.size)
            if trainer:
                from acclimate.training import ultralytics_trainer

                model_bytes = ultralytics_trainer.export(model_bytes)
            model = import_model(model_bytes, settings.reading.model_copy(update={"task": task}))
        except (AcclimateError, OSError) as error:
            raise AcclimateError(
                f"cannot load the teacher {path} (set model options in hub.teacher.reading): {error}"
            ) from None
        self._predictor = Predictor(model.graph, model.spec)
        min_score = BOX_LIST_MIN_SCORE if model.spec.listed else DEFAULT_MIN_SCORE
        super().__init__(path.name, model.source_classes, settings, min_score)

    def _predict_output(self, image: Image, mapped_classes: list[str | None], min_score: float) -> Output:
        class_mapping = {
            model_class: name for model_class, name in zip(self._model_classes, mapped_classes, strict=True) if name
        }
        prediction = self._predictor.run_inference(image)(min_score)
        output = self._predictor.task.filter_output(prediction, min_score, list(class_mapping) or [""])
        if isinstance(output, Classification):
            output = classify.select_confident(output)
        return output.model_copy(update={"names": [class_mapping[name] for name in output.names]})
