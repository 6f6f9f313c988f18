// Reads the files that a person attaches, and refuses those that no model could use.

// The formats that both browsers and the server decode, and the server's limits.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const MOST_IMAGE_BYTES = 20 * 2 ** 20;
const MOST_PIXELS = 64e6;
const MOST_ASPECT_RATIO = 200;
const MOST_TEXT_BYTES = 4 * 2 ** 20;

// Some systems know no type for a phone's pictures.
const isImage = ({ type, name }) => type.startsWith("image/") || /\.(heic|heif)$/i.test(name);

function read(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("cannot be read"));
    reader[method](file);
  });
}

async function readImage(file, takesImages) {
  if (!takesImages) throw new Error("is an image, and the model takes none");
  if (!IMAGE_TYPES.includes(file.type)) throw new Error("is not a PNG, JPEG, WebP, GIF or BMP");
  if (file.size > MOST_IMAGE_BYTES) throw new Error("is over the limit of 20 MiB for an image");
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error("is damaged");
  const { width, height } = bitmap;
  bitmap.close();
  if (width * height > MOST_PIXELS) throw new Error("has over 64 million pixels");
  if (Math.max(width / height, height / width) > MOST_ASPECT_RATIO) {
    throw new Error(`has one side over ${MOST_ASPECT_RATIO} times as long as the other`);
  }
  return read(file, "readAsDataURL");
}

async function readText(file) {
  if (file.type === "application/pdf") throw new Error("is a PDF. Attach its text instead");
  if (file.size > MOST_TEXT_BYTES) throw new Error("is over the limit of 4 MiB for a text");
  const text = await read(file, "readAsText");
  if (/[\0\ufffd]/.test(text)) throw new Error("is neither an image nor a text in UTF-8");
  if (!text.trim()) throw new Error("is empty");
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

/** Returns the images as data URLs, the texts as `{name, text}`, and a sentence for each refusal. */
export async function readAttachments(chosen, takesImages) {
  const [images, files, refusals] = [[], [], []];
  for (const file of chosen) {
    try {
      if (isImage(file)) images.push(await readImage(file, takesImages));
      else files.push(await readText(file));
    } catch (error) {
      refusals.push(`${file.name} ${error.message}.`);
    }
  }
  return { images, files, refusals };
}
