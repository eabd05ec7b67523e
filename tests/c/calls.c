/* Calls with answers that are known by hand. */
#include "fixture.h"

static const int64_t sizes[] = {4, 2}, strides[] = {2, 1};

static gpuloss_tensor matrix(void *data) {
  return (gpuloss_tensor){data, sizes, strides, 2, GPULOSS_FLOAT64};
}

static gpuloss_call call_of(const char *loss, const gpuloss_tensor *inputs,
                            const double *parameters, double *output) {
  return (gpuloss_call){.struct_size = sizeof(gpuloss_call),
                        .loss = loss,
                        .inputs = inputs,
                        .input_count = 2,
                        .parameters = parameters,
                        .parameter_count = gpuloss_find_loss(loss)->parameter_count,
                        .dim = -1,
                        .reduction = GPULOSS_MEAN,
                        .output = {.data = output, .dtype = GPULOSS_FLOAT64}};
}

static void test_value_and_gradient(void) {
  double values[8] = {3}, returns[8] = {1}, gradient[8] = {[7] = 9}, output = 0;
  const gpuloss_tensor inputs[] = {matrix(values), matrix(returns)};
  const gpuloss_tensor gradients[2] = {matrix(gradient)};
  gpuloss_call call = call_of("value", inputs, NULL, &output);
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && output == 0.5);
  output = 2;
  call.gradients = gradients;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[0] == 1 && gradient[7] == 0);
}

static void test_backward_asks_for_saved(void) {
  double p[8] = {1}, q[8] = {0}, gradient[8], output = 1, parameters[] = {1, 1e-8};
  const gpuloss_tensor inputs[] = {matrix(p), matrix(q)}, gradients[2] = {matrix(gradient)};
  gpuloss_call call = call_of("chi_square", inputs, parameters, &output);
  call.gradients = gradients;
  gpuloss_report report;
  CHECK(gpuloss_backward(&call, &report) == GPULOSS_SHORT_BUFFER);
  const size_t per_row = (size_t)gpuloss_find_loss("chi_square")->saved_per_row;
  CHECK(report.saved_bytes == (4 * per_row + 1) * sizeof(double));
}

static void test_classes(void) {
  double logits[8] = {0}, weight[2] = {1, 3}, gradient[8] = {[2] = 9},
         parameters[] = {-100, 0, 0, 1, 0}, output = 0;
  _Alignas(16) double saved[4 * 2 + 1];
  int64_t classes[] = {0, -100, 1, 1};
  const gpuloss_tensor inputs[] = {matrix(logits),
                                   {classes, sizes, strides + 1, 1, GPULOSS_INT64},
                                   {weight, sizes + 1, strides + 1, 1, GPULOSS_FLOAT64}};
  gpuloss_tensor gradients[3] = {matrix(gradient)};
  gpuloss_call call = call_of("cross_entropy", inputs, parameters, &output);
  call.input_count = 3;
  call.saved = saved;
  call.saved_bytes = sizeof saved;
  call.gradients = gradients;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && fabs(output - log(2)) < 1e-15);
  output = 7;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[2] == 0 && gradient[4] == 1.5);
  gradients[2] = inputs[2];
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_INVALID_ARGUMENT);
  classes[0] = 2;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_BAD_DATA && strstr(report.message, "Target 2"));
}

static void test_masks(void) {
  double values[8] = {3, 5}, returns[8] = {0}, numbers[8] = {1, 0.5}, output = 0;
  uint8_t booleans[8] = {255};
  const gpuloss_tensor inputs[] = {matrix(values), matrix(returns)};
  gpuloss_call call = call_of("value", inputs, NULL, &output);
  call.mask = (gpuloss_tensor){booleans, sizes, strides, 2, GPULOSS_UINT8};
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && output == 9);
  call.mask = matrix(numbers);
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_BAD_DATA && strstr(report.message, "mask"));
}

static void test_an_expected_gradient(void) {
  double values[8] = {3}, returns[8] = {1}, gradient[8] = {0}, output = 0, expected = 2;
  _Alignas(16) double saved[1];
  const gpuloss_tensor inputs[] = {matrix(values), matrix(returns)},
                       gradients[2] = {matrix(gradient)};
  gpuloss_call call = call_of("value", inputs, NULL, &output);
  call.host_expected = &expected;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_INVALID_ARGUMENT);
  call.gradients = gradients;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_SHORT_BUFFER &&
        report.saved_bytes == sizeof saved);
  call.saved = saved;
  call.saved_bytes = sizeof saved;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && output == 0.5 && gradient[0] == 1);
  call.flags = GPULOSS_GRADIENTS_WRITTEN;
  gradient[1] = 9;
  output = 2;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[1] == 9);
  output = 4;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[0] == 2 && gradient[1] == 0);
  output = 2;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[0] == 1);
}

/* Takes a step, checks its gradient, and returns what forward guessed. */
static double guess_before(double upstream, int64_t site) {
  double values[8] = {3}, returns[8] = {1}, gradient[8] = {0}, output, guess = 0;
  const gpuloss_tensor inputs[] = {matrix(values), matrix(returns)};
  const gpuloss_tensor gradients[2] = {matrix(gradient)};
  gpuloss_call call = call_of("mse", inputs, NULL, &output);
  call.gradients = gradients;
  call.flags = GPULOSS_SCALED_LATER;
  call.guess = (gpuloss_tensor){.data = &guess, .dtype = GPULOSS_FLOAT64};
  call.site = site;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && gradient[0] == guess / 2);
  const gpuloss_scaling scaling = {.struct_size = sizeof scaling,
                                   .gradient = gradients[0],
                                   .result = gradients[0],
                                   .upstream = call.output,
                                   .guess = call.guess,
                                   .site = site};
  output = upstream;
  CHECK(gpuloss_scale(&scaling, NULL) == GPULOSS_OK && gradient[0] == upstream / 2);
  return guess;
}

static void test_a_site_remembers(void) {
  CHECK(guess_before(0.25, 1) == 1);
  CHECK(guess_before(0x1p-12, GPULOSS_MAX_SITE) == 1);
  CHECK(guess_before(1, GPULOSS_MAX_SITE) == 0x1p-12);
  const double never_guessed[] = {0.375, 2, -0.5, 0, 0x1p-13, INFINITY, 0.5};
  for (size_t i = 0; i < sizeof never_guessed / sizeof *never_guessed; i++)
    CHECK(guess_before(never_guessed[i], 1) == 0.25);
  CHECK(guess_before(1, 1) == 0.5);
  CHECK(guess_before(1, 1) == 1);
  for (int i = 0; i <= UINT16_MAX; i++) guess_before(0.5, 1);
  CHECK(guess_before(0.5, 1) == 0.5);
}

/* Each bit of `halved` is a step of a cycle. No cycle takes more passes than guessing 1 would. */
static void test_factors_that_take_turns(void) {
  enum { CYCLE = 8, WARM_UP = CYCLE * CYCLE, STEPS = 32 * CYCLE };
  for (int halved = 0; halved < 1 << CYCLE; halved++) {
    int saved = 0;
    for (int step = 0; step < WARM_UP + STEPS; step++) {
      const double upstream = halved >> step % CYCLE & 1 ? 0.5 : 1;
      const double guess = guess_before(upstream, 2 + halved);
      if (step >= WARM_UP) saved += (guess == upstream) - (upstream == 1);
    }
    CHECK(saved >= 0);
  }
}

static void test_bad_sites(void) {
  double values[8] = {3}, gradient[8] = {0}, output = 1, guess;
  const gpuloss_tensor inputs[] = {matrix(values), matrix(values)};
  const gpuloss_tensor gradients[2] = {matrix(gradient)};
  gpuloss_call call = call_of("mse", inputs, NULL, &output);
  gpuloss_report report;
#define REFUSED(status, words) \
  CHECK((status) == GPULOSS_INVALID_ARGUMENT && strstr(report.message, words))
  call.gradients = gradients;
  call.site = GPULOSS_MAX_SITE + 1;
  REFUSED(gpuloss_forward(&call, &report), "site is 4097");
  call.site = 1;
  REFUSED(gpuloss_forward(&call, &report), "site needs GPULOSS_SCALED_LATER");
  call.flags = GPULOSS_SCALED_LATER;
  call.guess = (gpuloss_tensor){.data = &guess, .dtype = GPULOSS_FLOAT64};
  call.host_expected = &output;
  REFUSED(gpuloss_forward(&call, &report), "both given");
  call.reduction = GPULOSS_NONE;
  REFUSED(gpuloss_forward(&call, &report), "a reduced loss");
  gpuloss_scaling scaling = {.struct_size = sizeof scaling,
                             .gradient = gradients[0],
                             .result = gradients[0],
                             .upstream = inputs[0],
                             .site = -1};
  REFUSED(gpuloss_scale(&scaling, &report), "site is -1");
  scaling.site = 1;
  REFUSED(gpuloss_scale(&scaling, &report), "0-d upstream");
}

static void test_a_guess_for_float16(void) {
  const uint16_t one = 0x3c00;
  uint16_t values[8] = {one}, returns[8] = {0}, gradient[8] = {0};
  float output, guess;
  gpuloss_tensor inputs[] = {matrix(values), matrix(returns)}, gradients[2] = {matrix(gradient)};
  inputs[0].dtype = inputs[1].dtype = gradients[0].dtype = GPULOSS_FLOAT16;
  gpuloss_call call = call_of("mse", inputs, NULL, NULL);
  call.output = (gpuloss_tensor){.data = &output, .dtype = GPULOSS_FLOAT32};
  call.gradients = gradients;
  call.flags = GPULOSS_SCALED_LATER;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "float16 cannot"));
  call.loss = "l1";
  CHECK(gpuloss_steepest_slope(gpuloss_find_loss("l1"), 0, NULL) == 1);
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "needs a guess"));
  call.guess = (gpuloss_tensor){.data = &guess, .dtype = GPULOSS_FLOAT32};
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && guess == 8 << 14);
  call.site = 1;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "takes no site"));

  gpuloss_scaling scaling = {.struct_size = sizeof scaling,
                             .gradient = gradients[0],
                             .upstream = call.output,
                             .guess = call.guess};
  CHECK(gpuloss_scale(&scaling, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "result"));
  CHECK(gpuloss_scale(NULL, NULL) == GPULOSS_INVALID_ARGUMENT);
  scaling.result = gradients[0];
  output = 8;
  CHECK(gpuloss_scale(&scaling, NULL) == GPULOSS_OK && gradient[0] == one && gradient[1] == 0);
}

static void test_strips_ask_for_workspace(void) {
  double embeddings[8] = {1, 0, 1, 0, 0, 1, -1, 0}, parameters[] = {10, 1, 0}, output = 0;
  int64_t labels[] = {0, 0, 1, 2};
  int multiply_result = 0;
  const gpuloss_tensor inputs[] = {matrix(embeddings),
                                   {labels, sizes, strides + 1, 1, GPULOSS_INT64}};
  gpuloss_call call = call_of("fast_ap", inputs, parameters, &output);
  call.multiply = multiply;
  call.callback_context = &multiply_result;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_SHORT_BUFFER && output == 0);
  call.workspace = malloc(report.workspace_bytes);
  call.workspace_bytes = report.workspace_bytes;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_OK && fabs(output - 0.5) < 1e-9);
  multiply_result = 7;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_CALLBACK_FAILED);
  free(call.workspace);
}

/* With keys of zeros every logit is the bias, 0. */
static void test_pairs_with_learned_numbers(void) {
  double queries[8] = {1, 2, 1, 2, 1, 2, 1, 2}, keys[8] = {0}, scale = 3, bias = 0, output = 0;
  double parameters[] = {2, 0}, key_gradient[8], bias_gradient = 0;
  _Alignas(16) double saved[8 + 2 * 8 * 8];
  _Alignas(16) char workspace[1 << 14];
  int multiply_result = 0;
  gpuloss_tensor inputs[] = {matrix(queries),
                             matrix(keys),
                             {&scale, NULL, NULL, 0, GPULOSS_FLOAT64},
                             {&bias, NULL, NULL, 0, GPULOSS_FLOAT64}};
  const gpuloss_tensor gradients[4] = {
      [1] = matrix(key_gradient), [3] = {&bias_gradient, NULL, NULL, 0, GPULOSS_FLOAT64}};
  gpuloss_call call = call_of("siglip", inputs, parameters, &output);
  call.input_count = 4;
  call.flags = GPULOSS_FIRST_IS_CONSTANT;
  call.multiply = multiply;
  call.callback_context = &multiply_result;
  call.workspace = workspace;
  call.workspace_bytes = sizeof workspace;
  call.saved = saved;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_SHORT_BUFFER &&
        report.saved_bytes == sizeof saved);
  call.saved_bytes = sizeof saved;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && fabs(output - 4 * log(2)) < 1e-12);
  output = 1;
  call.gradients = gradients;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && bias_gradient == 1 && key_gradient[7] == 3);
  call.flags = GPULOSS_SECOND_IS_CONSTANT;
  CHECK(gpuloss_backward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "constant"));
  inputs[1] = inputs[2];
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "1 matrices"));
}

static int fail_on_first_strip(void *context, int64_t first, int64_t rows) {
  return context && first == 0 && rows == 3;
}

/* With a weight of zeros and equal biases, each of the two classes has a probability of 1/2. */
static void test_a_head(void) {
  double input[8] = {1, 0, NAN, 0, 0, 2, 0, 4}, weight[4] = {0}, bias[2] = {5, 5};
  double input_gradient[8], weight_gradient[4], bias_gradient[2], output = 0, expected = 3;
  double parameters[] = {-100, 0, 0, 1, 0};
  int64_t classes[] = {0, -100, 1, 1};
  int multiply_result = 0;
  const int64_t square[] = {2, 2};
  const gpuloss_tensor inputs[] = {matrix(input), {classes, sizes, strides + 1, 1, GPULOSS_INT64}};
  const gpuloss_tensor gradients[2] = {matrix(input_gradient)};
  gpuloss_head head = {.struct_size = sizeof head,
                       .weight = {weight, square, strides, 2, GPULOSS_FLOAT64},
                       .bias = {bias, square, strides + 1, 1, GPULOSS_FLOAT64},
                       .weight_gradient = {weight_gradient, square, strides, 2, GPULOSS_FLOAT64},
                       .bias_gradient = {bias_gradient, square, strides + 1, 1, GPULOSS_FLOAT64},
                       .dtype = GPULOSS_FLOAT64};
  gpuloss_call call = call_of("cross_entropy", inputs, parameters, &output);
  call.heads = &head;
  call.head_count = 1;
  call.strip_rows = 3;
  call.gradients = gradients;
  call.host_expected = &expected;
  gpuloss_report report;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "multiply"));
  call.multiply = multiply;
  call.callback_context = &multiply_result;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_SHORT_BUFFER && output == 0);
  call.workspace = malloc(report.workspace_bytes);
  call.workspace_bytes = report.workspace_bytes;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_OK && fabs(output - log(2)) < 1e-15);
  CHECK(weight_gradient[0] == -0.5 && weight_gradient[3] == -3 && bias_gradient[0] == 0.5);
  output = 6;
  call.flags = GPULOSS_GRADIENTS_WRITTEN;
  CHECK(gpuloss_backward(&call, &report) == GPULOSS_OK && weight_gradient[3] == -6);
  output = 12;
  call.flags = 0;
  CHECK(gpuloss_backward(&call, &report) == GPULOSS_OK && bias_gradient[1] == -2);

  expected = 1e-60;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "not 1e-60"));
  call.host_expected = NULL;
  call.on_strip = fail_on_first_strip;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "unreduced"));
  call.reduction = GPULOSS_NONE;
  double terms[4];
  call.expected = call.output = (gpuloss_tensor){terms, sizes, strides + 1, 1, GPULOSS_FLOAT64};
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_CALLBACK_FAILED);
  head.bias.sizes = sizes;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_INVALID_ARGUMENT &&
        strstr(report.message, "bias"));
  call.loss = "nll";
  call.parameter_count = 1;
  CHECK(gpuloss_forward(&call, &report) == GPULOSS_UNSUPPORTED);
  free(call.workspace);
}

static void test_statistics(void) {
  double values[8] = {3}, zeros[8] = {0}, output = 0, share = 0;
  const double parameters[] = {1, 0, 0};
  const gpuloss_tensor inputs[] = {matrix(values), matrix(zeros), matrix(zeros)};
  gpuloss_tensor statistic = {.data = &share, .dtype = GPULOSS_FLOAT64};
  gpuloss_call call = call_of("clipped_value", inputs, parameters, &output);
  call.input_count = 3;
  call.statistics = &statistic;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_OK && output == 0.125 && share == 0.125);
  statistic.data = NULL;
  CHECK(gpuloss_forward(&call, NULL) == GPULOSS_INVALID_ARGUMENT);
}

static void test_a_summed_gradient(void) {
  double means[4] = {0}, counts[8] = {1, 0, 1}, thetas[8] = {0}, gradient[4] = {0}, upstream = 1;
  const int64_t column_sizes[] = {4, 1}, unit_strides[] = {1, 1};
  gpuloss_tensor inputs[] = {
      {means, sizes + 1, strides + 1, 1, GPULOSS_FLOAT64}, matrix(counts), matrix(thetas)};
  gpuloss_tensor gradients[3] = {{gradient, sizes + 1, strides + 1, 1, GPULOSS_FLOAT64}};
  gpuloss_call call = call_of("negative_binomial_nll", inputs, NULL, &upstream);
  call.input_count = 3;
  call.reduction = GPULOSS_SUM;
  call.gradients = gradients;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_OK && gradient[0] == 1 && gradient[1] == 2);
  inputs[0] = (gpuloss_tensor){means, column_sizes, unit_strides, 2, GPULOSS_FLOAT64};
  gradients[0] = inputs[0];
  gradients[0].data = gradient;
  CHECK(gpuloss_backward(&call, NULL) == GPULOSS_UNSUPPORTED && gradient[0] == 1);
}

int main(void) {
  test_value_and_gradient();
  test_backward_asks_for_saved();
  test_classes();
  test_masks();
  test_an_expected_gradient();
  test_a_site_remembers();
  test_factors_that_take_turns();
  test_bad_sites();
  test_a_guess_for_float16();
  test_strips_ask_for_workspace();
  test_pairs_with_learned_numbers();
  test_a_head();
  test_statistics();
  test_a_summed_gradient();
  return failures != 0;
}
