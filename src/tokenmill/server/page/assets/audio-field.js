// A field whose value is a recording: a chosen file, or one that is made with the microphone.
import { bytes } from "./format.js";
import { html, useEffect, useId, useMemo, useRef, useState } from "./vendor.js";
import { Icon, Problem } from "./widgets.js";

const MICROPHONE_PROBLEMS = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser's site settings.",
  NotFoundError: "The browser finds no microphone.",
};

async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Error("A browser offers the microphone only over HTTPS, or on localhost.");
  }
  // These filters are made for calls, and distort what the model hears.
  const audio = { noiseSuppression: false, echoCancellation: false };
  return navigator.mediaDevices.getUserMedia({ audio });
}

/** `onFile` gets null as a recording starts, and its file as it ends, also with the component. */
function useRecorder(onFile) {
  const [state, setState] = useState("idle");
  const [problem, setProblem] = useState(null);
  const own = useRef({ recorder: null, isGone: false }).current;
  const stop = () => own.recorder?.stop();
  useEffect(
    () => () => {
      own.isGone = true;
      stop();
    },
    [],
  );

  async function record(stream) {
    const pieces = [];
    own.recorder = new MediaRecorder(stream);
    own.recorder.ondataavailable = ({ data }) => pieces.push(data);
    const ended = new Promise((resolve) => (own.recorder.onstop = resolve));
    own.recorder.start();
    setState("recording");
    onFile(null);
    await ended;
    onFile(new File(pieces, "Microphone", { type: pieces[0]?.type }));
  }
  async function start() {
    if (state !== "idle") return;
    setState("asking");
    setProblem(null);
    let stream;
    try {
      stream = await openMicrophone();
      if (!own.isGone) await record(stream);
    } catch (error) {
      setProblem(MICROPHONE_PROBLEMS[error.name] ?? error.message);
    } finally {
      stream?.getTracks().forEach((track) => track.stop());
      setState("idle");
    }
  }
  return { isRecording: state === "recording", problem, start, stop };
}

function Player({ file }) {
  const url = useMemo(() => URL.createObjectURL(file), [file]);
  useEffect(() => () => URL.revokeObjectURL(url), [url]);
  return html`<small class="plain">${`${file.name}, ${bytes(file.size)}`}</small>
    <audio controls src=${url} aria-label="Play the recording" />`;
}

export function AudioField({ label, value, problem, onValue }) {
  const [id, chooser] = [useId(), useRef()];
  const recorder = useRecorder(onValue);
  function take({ target }) {
    if (target.files.length > 0) onValue(target.files[0]);
    target.value = ""; // Otherwise the same file could not be chosen again.
  }
  return html`<div class="field" role="group" aria-labelledby=${id}>
    <label id=${id}>${label}</label>
    <div class="row wraps">
      <button
        type="button"
        disabled=${recorder.isRecording}
        onClick=${() => chooser.current.click()}
      >
        <${Icon} name="upload" />Choose a file
      </button>
      <button type="button" onClick=${recorder.isRecording ? recorder.stop : recorder.start}>
        <${Icon} name=${recorder.isRecording ? "stop" : "microphone"} />
        ${recorder.isRecording ? "Stop recording" : "Record"}
      </button>
      ${recorder.isRecording && html`<p class="waiting" role="status">Recording</p>`}
    </div>
    <input ref=${chooser} type="file" accept="audio/*,video/*" hidden onChange=${take} />
    ${value && html`<${Player} file=${value} />`}
    <${Problem}>${recorder.problem}<//>
    <${Problem}>${problem}<//>
  </div>`;
}
