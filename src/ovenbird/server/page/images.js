// Turning a user's file into an image for a message: {name, url}, where `url` is a data URL.

const MAX_FILE_BYTES = 64 << 20;
// Every request carries all of a conversation's images, and models look at far fewer pixels than a camera takes.
const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 1 << 20;
const UNCHANGED_TYPES = ["image/png", "image/jpeg"];

/** Throws an Error whose message is for the user. */
export async function readImage(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over the limit of ${MAX_FILE_BYTES >> 20} MiB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Try a PNG or a JPEG.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const isFine = scale === 1 && file.size <= MAX_UNCHANGED_BYTES && UNCHANGED_TYPES.includes(file.type);
  const url = isFine ? await dataUrl(file) : asJpeg(bitmap, scale);
  bitmap.close();
  return { name: file.name, url };
}

export function imageView({ name, url }) {
  return Object.assign(new Image(), { src: url, alt: name });
}

function asJpeg(bitmap, scale) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would make what is transparent black
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
