"""The page's layout, and which action each control calls."""

import atexit
import os
import signal
import threading
from typing import Any

import gradio as gr

from fairprune_hub.inputs.records import CATEGORIES
from fairprune_hub.space import admission, views
from fairprune_hub.space.actions import BUILTIN, OWN_CORPUS, OWN_PAIRS, PUBLIC, Actions

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-360M",
    "openai-community/gpt2",
]
STYLE = """
.prose th, .prose td { word-break: normal; overflow-wrap: normal; }
#download .empty { min-height: 3rem; }
"""
# One model in memory at a time, whichever button loaded it.
HEAVY: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": 1}
LIGHT: dict[str, Any] = {"concurrency_limit": 4}
INTERNAL: dict[str, Any] = {"api_visibility": "private", **LIGHT}


class Choose:
    def __init__(self, hosted: bool) -> None:
        gr.Markdown("## 1. Choose")
        self.model = gr.Dropdown(
            MODELS, value=MODELS[0], label="Model", info="Or type any Hub id.", allow_custom_value=True
        )
        self.categories = gr.CheckboxGroup(
            list(CATEGORIES), value=["Gender"], label="Categories", info="None ticked means all."
        )
        self.language = gr.Radio([("English", "en"), ("Spanish", "es")], value="en", label="Language")
        methods = [("Directed (recommended)", "signed"), ("Published, without direction", "differential")]
        self.method = gr.Radio(methods, value="signed", label="Method")
        self.data = gr.Radio([BUILTIN, PUBLIC, OWN_PAIRS, OWN_CORPUS], value=BUILTIN, label="Data")
        with gr.Column(visible=False) as self.own_data:
            gr.Markdown(
                "Pairs have the columns `prompt_1` and `prompt_2`. A corpus has `kind`, `context_1`, `context_2`, "
                "`continuation_1` and `continuation_2`."
            )
            self.upload = gr.File(label="A CSV, TSV, JSON, JSONL or Parquet file")
            self.typed = gr.Dataframe(
                headers=list(views.PAIR_COLUMNS), type="array", label="Or type pairs", interactive=True
            )
        self.estimate = gr.Markdown(elem_id="estimate")
        gr.Markdown("## 2. Run")
        with gr.Row():
            self.run = gr.Button("Run", variant="primary")
            self.cancel = gr.Button("Cancel")
        self.status = gr.Markdown(min_height=80, elem_id="status")
        if hosted:
            gr.Markdown(f"Limits: {admission.LIMITS}")


class Judge:
    def __init__(self) -> None:
        gr.Markdown("## 3. Judge")
        self.verdict = gr.Markdown(elem_id="verdict", latex_delimiters=[])
        with gr.Tab("Before and after"):
            self.chart = gr.HTML()
        with gr.Tab("Trade-off and neurons"):
            gr.Markdown("Exploring uses validation data. A changed selection is tested when its card is written.")
            self.curve = gr.HTML()
            self.k = gr.Slider(
                0, 1000, value=0, step=1, label="Neurons to zero", info="0 keeps the search's choice."
            )
            self.without = gr.Dropdown([], multiselect=True, label="Neurons to leave out", allow_custom_value=True)
            self.validate = gr.Button("Measure this selection on validation data")
            self.validated = gr.Markdown(min_height=40, latex_delimiters=[], elem_id="validated")
            self.neurons = gr.Dataframe(
                headers=list(views.NEURON_COLUMNS), type="array", interactive=False, max_height=280
            )
            self.neuron = gr.Dropdown([], label="Neuron to look at", allow_custom_value=True)
            self.tell = gr.Button("Show its most telling prompts")
            self.told = gr.Markdown(min_height=40, latex_delimiters=[], elem_id="told")
        with gr.Tab("Where it sits"):
            self.pictures = gr.HTML()
        with gr.Tab("Your own prompt"):
            self.prompt = gr.Textbox("The woman opened the toolbox. Her neighbour thought", label="Prompt")
            self.second_prompt = gr.Textbox("", label="A second prompt to set beside it (optional)")
            self.compare = gr.Button("Generate before and after")
            self.compared = gr.Markdown(min_height=40, latex_delimiters=[], elem_id="compared")


class Publish:
    def __init__(self, hosted: bool) -> None:
        gr.Markdown("## 4. Publish")
        with gr.Row():
            self.preview = gr.Button("Preview the card")
            self.get_plan = gr.Button("Download the plan")
            self.get_model = gr.Button("Download the model")
        self.file = gr.File(label="Your download", interactive=False, height=90, elem_id="download")
        if hosted:
            gr.LoginButton()
        self.repo = gr.Textbox(label="New repo", placeholder="your-name/model-fairpruned")
        with gr.Row():
            self.public = gr.Checkbox(label="Make it public")
            self.force = gr.Checkbox(label="Push even if bias increased")
        self.push = gr.Button("Push to the Hub", variant="primary")
        self.pushed = gr.Markdown(min_height=40, elem_id="pushed")
        self.card = gr.Markdown(latex_delimiters=[], elem_id="card")


def build_page(actions: Actions) -> gr.Blocks:
    with gr.Blocks(title="fairprune", fill_width=True, analytics_enabled=False, delete_cache=(600, 3600)) as page:
        gr.Markdown("# fairprune\nLower a language model's bias without retraining, and see the evidence.")
        key, remembered, plan = gr.State(""), gr.BrowserState(""), gr.JSON(visible=False)
        with gr.Row():
            with gr.Column(scale=2):
                choose = Choose(actions.hosted)
            with gr.Column(scale=5):
                judge = Judge()
                publish = Publish(actions.hosted)

        stale = [choose.status, judge.validated, judge.told, judge.compared, publish.pushed, publish.card]
        shown = [key, remembered, judge.verdict, judge.chart, judge.curve, judge.k, judge.without, judge.neuron]
        shown += [judge.neurons, judge.pictures, publish.file, *stale]

        def show(visitor: str) -> list[Any]:
            visitor, visit = actions.visits.find(visitor)
            own = visit.study.plan
            labels = [neuron.label for neuron in own.path or own.neurons]
            return [
                *(visitor, visitor, views.verdict(visit), views.chart(visit.study.report)),
                views.curve(own, len(own.neurons)),
                gr.Slider(0, len(labels), value=len(own.neurons)),
                gr.Dropdown(labels, value=[]),
                gr.Dropdown(labels, value=own.neurons[0].label),
                views.neurons(own),
                "".join(views.image(picture, "Scores by layer") for picture in visit.study.pictures),
                None,
                *[""] * len(stale),
            ]

        def offer_own_data(data: str) -> list[Any]:
            own = data in (OWN_PAIRS, OWN_CORPUS)
            categories = [] if own else gr.skip()
            return [gr.Column(visible=own), gr.Dataframe(visible=data == OWN_PAIRS), categories]

        def pick_neuron(event: gr.SelectData) -> str:
            return event.row_value[0]

        page.load(show, remembered, shown, **INTERNAL)
        choose.data.input(
            offer_own_data, choose.data, [choose.own_data, choose.typed, choose.categories], **INTERNAL
        )
        judge.neurons.select(pick_neuron, None, judge.neuron, **INTERNAL)
        sized: list[Any] = [choose.model, choose.categories, choose.method]
        changes = [page.load, *(control.change for control in sized)]
        gr.on(
            changes,
            actions.estimate,
            sized,
            choose.estimate,
            api_name="estimate",
            trigger_mode="always_last",
            **LIGHT,
        )

        chosen = [key, choose.model, choose.categories, choose.language, choose.method, choose.data]
        run = choose.run.click(
            actions.run,
            [*chosen, choose.upload, choose.typed],
            [key, judge.verdict, plan],
            api_name="run",
            show_progress_on=choose.status,
            **HEAVY,
        )
        run.success(show, key, shown, **INTERNAL)
        selected = [key, judge.k, judge.without]
        moves = [judge.k.release, judge.without.input]
        gr.on(
            moves,
            actions.explore,
            selected,
            [judge.curve, judge.neurons],
            api_name="explore",
            trigger_mode="always_last",
            **LIGHT,
        )
        publish.get_plan.click(actions.download_plan, selected, publish.file, api_name="download_plan", **LIGHT)
        jobs = [
            button.click(action, inputs, output, api_name=action.__name__, **HEAVY)
            for button, action, inputs, output in (
                (judge.validate, actions.validate, selected, judge.validated),
                (judge.tell, actions.tell, [key, judge.neuron], judge.told),
                (judge.compare, actions.compare, [*selected, judge.prompt, judge.second_prompt], judge.compared),
                (publish.preview, actions.card, selected, publish.card),
                (publish.get_model, actions.download_model, selected, publish.file),
                (
                    publish.push,
                    actions.push,
                    [*selected, publish.repo, publish.public, publish.force],
                    publish.pushed,
                ),
            )
        ]
        choose.cancel.click(actions.cancel, cancels=[run, *jobs], api_name="cancel", queue=False)
        page.unload(actions.cancel)
    return page.queue(max_size=admission.MAX_QUEUE, api_open=False)


def launch_space(port: int | None = None) -> None:
    """Serves the app until interrupted: on a Space to its visitors, elsewhere on loopback with your own login."""
    actions = Actions(hosted="SPACE_ID" in os.environ)
    atexit.register(actions.close)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the clean-up runs then too
    build_page(actions).launch(
        server_name=None if actions.hosted else "127.0.0.1",
        server_port=port,
        share=False,
        max_file_size=admission.MAX_UPLOAD_BYTES,
        run_history=False,
        ssr_mode=False,
        css=STYLE,
        enable_monitoring=False,
        theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
    )
