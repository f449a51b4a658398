import com.example.model.Model;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;

/** Uses the Android example as an app would: App CACHE WEIGHTS IN.bin OUT.bin */
public final class App {
    static void expect(Class<?> type, AutoCloseable action) {
        try {
            action.close();
        } catch (Exception error) {
            if (type.isInstance(error)) return;
        }
        throw new AssertionError("expected " + type);
    }

    public static void main(String[] arguments) throws IOException {
        File cache = new File(arguments[0]);
        FileChannel file = FileChannel.open(Path.of(arguments[1]));
        ByteBuffer weights = file.map(FileChannel.MapMode.READ_ONLY, 0, file.size());
        ByteBuffer input = Model.newInput().put(Files.readAllBytes(Path.of(arguments[2]))), output = Model.newOutput();
        expect(IOException.class, () -> new Model(cache, null));
        Model model = new Model(cache, weights);
        expect(IllegalArgumentException.class, () -> model.infer(ByteBuffer.allocateDirect(1), output));
        model.infer(input, output);
        System.out.println(model.variant());
        model.close();
        expect(IllegalStateException.class, () -> model.infer(input, output));
        byte[] bytes = new byte[output.capacity()];
        output.get(bytes);
        Files.write(Path.of(arguments[3]), bytes);
    }
}
