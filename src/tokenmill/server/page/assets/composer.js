import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Icon, IconButton, Problem, submitted } from "./widgets.js";

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** Enter submits its form, and Shift+Enter adds a line. */
export function GrowingText({ value, onValue, ...rest }) {
  const area = useRef();
  useLayoutEffect(() => {
    area.current.style.height = "auto";
    area.current.style.height = `${area.current.scrollHeight || 28}px`;
  });
  function onKeyDown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return html`<textarea
    ref=${area}
    rows="1"
    value=${value}
    onKeyDown=${onKeyDown}
    onInput=${(event) => onValue(event.target.value)}
    ...${rest}
  />`;
}

export function Composer({ label, work, takesImages, onSend, keepsText }) {
  const [text, setText] = useState("");
  const [images, setImages] = useState([]);
  const [problem, setProblem] = useState(null);
  const [picker, form] = [useRef(), useRef()];
  const focus = () => form.current.querySelector("textarea").focus();
  useLayoutEffect(focus, []);
  const isEmpty = !text.trim() && !images.length;

  async function attach(files) {
    const pictures = [...files].filter((file) => file.type.startsWith("image/"));
    if (pictures.length < files.length) setProblem("Only images can be attached.");
    else setProblem(files.length && !takesImages ? "This model takes no images." : null);
    if (!takesImages) return;
    const urls = await Promise.all(pictures.map(asDataUrl));
    setImages((earlier) => [...earlier, ...urls]);
    picker.current.value = "";
  }
  function send() {
    if (isEmpty || work.isBusy) return;
    onSend({ role: "user", content: text, images });
    focus();
    setProblem(null);
    if (keepsText) return;
    setText("");
    setImages([]);
  }
  function onDrop(event) {
    if (event.dataTransfer.files.length) event.preventDefault();
    attach(event.dataTransfer.files);
  }

  return html`<form
    class="composer"
    ref=${form}
    onSubmit=${submitted(send)}
    onDrop=${onDrop}
    onKeyDown=${(event) => event.key === "Escape" && work.stop()}
  >
    <${Problem}>${problem}<//>
    <div class="thumbnails">
      ${images.map(
        (url, index) =>
          html`<span>
            <img src=${url} alt="Image ${index + 1}" />
            <${IconButton}
              icon="close"
              label="Remove image ${index + 1}"
              onClick=${() => setImages(images.toSpliced(index, 1))}
            />
          </span>`,
      )}
    </div>
    <div class="row bottom">
      ${
        takesImages &&
        html`<input
            ref=${picker}
            type="file"
            accept="image/*"
            multiple
            hidden
            onChange=${(event) => attach(event.target.files)}
          />
          <${IconButton}
            icon="image"
            label="Attach an image"
            onClick=${() => picker.current.click()}
          />`
      }
      <${GrowingText}
        aria-label=${label}
        placeholder=${label}
        value=${text}
        onValue=${setText}
        onPaste=${(event) => attach(event.clipboardData.files)}
      />
      ${
        work.isBusy
          ? html`<button
              key="stop"
              type="button"
              class="primary square"
              aria-label="Stop"
              title="Stop (Esc)"
              onClick=${work.stop}
            >
              <${Icon} name="stop" />
            </button>`
          : html`<button
              key="send"
              class="primary square"
              aria-label="Send"
              title="Send (Enter)"
              disabled=${isEmpty}
            >
              <${Icon} name="send" />
            </button>`
      }
    </div>
  </form>`;
}

/** A kept message in the form that the server takes. */
export function wireMessage({ role, content, images, reasoning }) {
  if (!images?.length) return { role, content, reasoning_content: reasoning || undefined };
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...pictures, { type: "text", text: content }] };
}
