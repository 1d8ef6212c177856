// Text in and text out in bare ONNX Runtime, for a file exported with --with-tokenizer --required-inputs.
//
// text_model FILE TEXT

#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <filesystem>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("Usage: text_model FILE TEXT");
  Ort::Env env;
  Ort::Session session(env, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions());
  std::vector<uint8_t> text(argv[2], argv[2] + std::strlen(argv[2]));
  int64_t shape[] = {1, static_cast<int64_t>(text.size())}, beams = 4, new_tokens = 256, one = 1;

  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const char *names[] = {"text", "num_beams", "max_new_tokens"}, *wanted = "output";
  Ort::Value inputs[] = {Ort::Value::CreateTensor(memory, text.data(), text.size(), shape, 2),
                         Ort::Value::CreateTensor(memory, &beams, 1, &one, 1),
                         Ort::Value::CreateTensor(memory, &new_tokens, 1, &one, 1)};
  auto outputs = session.Run(Ort::RunOptions(), names, inputs, 3, &wanted, 1);
  auto size = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  std::cout.write(outputs[0].GetTensorData<char>(), size) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
