"use strict";

withToken(() => get("openapi.json")).then((spec) => {
  const ui = SwaggerUIBundle({
    spec,
    domNode: $("main"),
    deepLinking: true,
    defaultModelsExpandDepth: 0,
    onComplete: () => token() && ui.preauthorizeApiKey("token", token()),
  });
  $("main").hidden = false;
}, showFailure);
