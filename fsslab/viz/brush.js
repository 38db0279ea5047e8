// Shows a stroke while it is drawn, and sends it to Python, which paints it at the image's own resolution.
function render({ model, el }) {
  const canvas = el.appendChild(document.createElement("canvas"));
  const pen = canvas.getContext("2d");
  const picture = new Image();
  let stroke = null;
  canvas.className = "fsslab-brush";
  canvas.style.cssText = "width: min(100%, 560px); cursor: crosshair; touch-action: none";

  function redraw() {
    [canvas.width, canvas.height] = [picture.width, picture.height];
    pen.drawImage(picture, 0, 0);
    if (!stroke) return;
    const lineWidth = model.get("width") * Math.max(canvas.width, canvas.height);
    Object.assign(pen, { lineWidth, lineCap: "round", lineJoin: "round", strokeStyle: model.get("colour") });
    pen.globalAlpha = 0.6;
    pen.beginPath();
    for (const [x, y] of [stroke[0], ...stroke]) pen.lineTo(x * canvas.width, y * canvas.height);
    pen.stroke();
  }

  function extend(event) {
    const box = canvas.getBoundingClientRect();
    stroke.push([(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]);
    redraw();
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    stroke = [];
    extend(event);
  };
  canvas.onpointermove = (event) => stroke && extend(event);
  canvas.onpointerup = canvas.onpointercancel = () => {
    if (stroke) model.send({ points: stroke, name: model.get("name") });
    stroke = null;
  };

  const show = () => (picture.src = model.get("picture"));
  picture.onload = redraw;
  model.on("change:picture", show);
  show();
}

export default { render };
